"""/v1/responses and /v1/messages with the real clients, and what agents need of any chat."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from scripted import write_scripted
from servers import serve, triton
from wire import call

REPLIES = {
    "answer": ["<think>It is ", "done.</think>", "The word", " is heron."],
    "read": [
        "<think>I need",
        " both.</think>Reading",
        ' them.\n<tool_call>\n{"name": "read", "arguments": {"path": "a',
        '.txt"}}\n</tool_call>\n<tool_call>\n{"name": "read", "arguments": {"path": "b',
        '.py"}}\n</tool_call>',
    ],
    "bare": ['{"name": "bare", "arguments": {}}', " That", " will do."],
    "files__patch": [
        '<tool_call>\n{"name": "files__patch", "arguments": {"input": "+',
        'x\\n"}}\n</tool_call>',
    ],
}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file."}
PATHS = [{"path": "a.txt"}, {"path": "b.py"}]
ASK = [{"role": "user", "content": "What is the word?"}]
CHAT = "/v1/chat/completions"
KEY = {"X-Api-Key": "sesame"}
NOTE = "[An image was left out here: this model reads only text.]"


class Mood(BaseModel):
    happy: bool


@pytest.fixture(scope="module", params=[serve, triton])
def scripted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    write_scripted(folder, REPLIES)
    flags = ["--model", folder, "--device=cpu", "--threads=1", "--kv-cache-size=16MiB"]
    with request.param(*flags, env={"WINGBEAT_API_KEY": "sesame"}) as server:
        yield server


@pytest.fixture
def responses(scripted):
    return openai.OpenAI(base_url=scripted.url + "/v1", api_key="sesame", max_retries=0).responses


@pytest.fixture
def messages(scripted):
    return anthropic.Anthropic(base_url=scripted.url, api_key="sesame", max_retries=0).messages


def without_ids(parts):
    def plain(part):
        fields = part.model_dump(exclude={"id", "call_id"}, exclude_none=True)
        return json.loads(json.dumps(fields))

    return [plain(part) for part in parts]


def assert_same_prompt(server, route, body, chat):
    """The prefix cache has all of a prompt but its last token only if it has seen that prompt."""
    salt = {"cache_salt": json.dumps(body)[-1000:]}
    size = call(server, CHAT, chat | salt, KEY).json()["usage"]["prompt_tokens"]
    usage = call(server, route, body | salt, KEY).json()["usage"]
    if route == "/v1/messages":
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, size - 1)
    else:
        cached = usage["input_tokens_details"]["cached_tokens"]
        assert (usage["input_tokens"], cached) == (size, size - 1)


def as_chat(ids, results, **fields):
    """The round of `read`, as chat completions have it."""
    calls = [
        {"id": id, "function": {"name": "read", "arguments": json.dumps(path)}}
        for id, path in zip(ids, PATHS, strict=True)
    ]
    said = {"content": "Reading them.", "reasoning_content": "I need both.", "tool_calls": calls}
    turns = [{"role": "system", "content": "Be brief."}, *ASK, {"role": "assistant", **said}]
    turns += [{"role": "tool", "content": result} for result in results]
    return {"messages": turns, "tools": [{"function": READ | {"parameters": SCHEMA}}], **fields}


def respond(responses, **fields):
    """The response, which its stream must join to. Both must fit the package's own types."""
    whole = Response.model_validate_json(responses.with_raw_response.create(**fields).text)
    events = [event.to_dict() for event in responses.create(**fields, stream=True)]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    events = [TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events]
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and without_ids(done) == without_ids(whole.output)
    for index, item in enumerate(done):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added" and own[0].item.id == item.id
        text = getattr(item, "arguments", None) or getattr(item, "input", None)
        joined = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert joined == (text or item.content[0].text)
    return whole


def test_a_response_calls_tools_and_goes_on_from_their_results(scripted, responses):
    tools = [{"type": "function", "parameters": SCHEMA, "strict": False, **READ}]
    fields = {"model": "m", "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    fields["tools"] = [*tools, {"type": "web_search"}]
    first = respond(responses, input=ASK[0]["content"], **fields)
    thoughts, _, *calls = first.output
    assert (thoughts.content[0].text, first.output_text) == ("I need both.", "Reading them.")
    assert [json.loads(each.arguments) for each in calls] == PATHS and first.status == "completed"
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    ids, outputs = [each.call_id for each in calls], ["heron", [{"type": "input_image"}]]
    items = [*ASK, *(item.to_dict() for item in first.output)]
    for id, output in zip(ids, outputs, strict=True):
        items.append({"type": "function_call_output", "call_id": id, "output": output})
    chat = as_chat(ids, ["heron", NOTE], reasoning_effort="low")
    assert_same_prompt(scripted, "/v1/responses", {"input": items, **fields}, chat)
    with responses.stream(input=items, **fields) as stream:
        assert stream.get_final_response().output_text == "The word is heron."


def test_a_custom_tool_in_a_namespace_gets_its_own_kind_of_call(scripted, responses):
    patch = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "Files.", "tools": [patch]}]
    [made] = respond(responses, model="m", input=ASK, tools=tools).output
    assert made.type == "custom_tool_call"
    assert (made.namespace, made.name, made.input) == ("files", "patch", "+x\n")
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done."}
    function = {"name": "files__patch", "arguments": {"input": "+x\n"}}
    turns = [{"role": "assistant", "tool_calls": [{"function": function}]}]
    chat = {"messages": [*ASK, *turns, {"role": "tool", "content": "Done."}]}
    assert_same_prompt(scripted, "/v1/responses", {"input": [*ASK, made.to_dict(), result]}, chat)


def test_a_response_keeps_to_its_limit_its_format_and_its_choice_of_tool(responses):
    tools = [{"type": "function", "parameters": SCHEMA, "strict": False, **READ}]
    cut = respond(responses, model="m", input=ASK, tools=tools, max_output_tokens=3)
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]
    plain = respond(responses, model="m", input=ASK, tools=tools, tool_choice="none")
    assert plain.output_text == "The word is heron."
    assert isinstance(responses.parse(model="m", input=ASK, text_format=Mood).output_parsed, Mood)


def converse(messages, /, **fields):
    """The message, which its stream must join to. Both must fit the package's own types."""
    fields = {"model": "m", "max_tokens": 1000} | fields
    raw = messages.with_raw_response.create(**fields)
    whole = anthropic.types.Message.model_validate_json(raw.http_response.read())
    for event in messages.create(**fields, stream=True):
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event.to_dict())
    with messages.stream(**fields) as stream:
        joined = stream.get_final_message()
    assert without_ids(joined.content) == without_ids(whole.content)
    assert (joined.stop_reason, joined.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert joined.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_a_message_calls_tools_and_goes_on_from_their_results(scripted, messages):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
    fields = {"system": [*system, {"type": "text", "text": "Be brief."}]}
    fields |= {"tools": [READ | {"input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    first = converse(messages, messages=ASK, **fields)
    thoughts, text, *calls = first.content
    assert (thoughts.thinking, text.text) == ("I need both.", "Reading them.")
    assert [each.input for each in calls] == PATHS and first.stop_reason == "tool_use"
    count = messages.count_tokens(model="m", messages=ASK, **fields).input_tokens
    assert count == first.usage.input_tokens + first.usage.cache_read_input_tokens

    ids = [each.id for each in calls]
    results = [{"content": "gone", "is_error": True}, {"content": [{"type": "image"}]}]
    for id, result in zip(ids, results, strict=True):
        result |= {"type": "tool_result", "tool_use_id": id}
    turns = [*ASK, {"role": "assistant", "content": [each.to_dict() for each in first.content]}]
    turns.append({"role": "user", "content": results})
    chat = as_chat(ids, ["Error: gone", NOTE], think=True)
    assert_same_prompt(scripted, "/v1/messages", {"messages": turns, **fields}, chat)
    last = converse(messages, messages=turns, **fields)
    assert (last.content[-1].text, last.stop_reason) == ("The word is heron.", "end_turn")


def test_text_after_a_call_keeps_its_place_and_stays_in_the_calls_turn(
    scripted, responses, messages
):
    tools = [{"name": "bare", "input_schema": {"type": "object"}}]
    made, said = converse(messages, messages=ASK, tools=tools).content
    assert (made.name, said.text) == ("bare", "That will do.")
    tools = [{"type": "function", "name": "bare", "parameters": None, "strict": False}]
    made, said = respond(responses, model="m", input=ASK, tools=tools).output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Done."}
    turn = {"content": "That will do.", "tool_calls": [{"function": {"name": "bare"}}]}
    chat = {"messages": [*ASK, {"role": "assistant", **turn}, {"role": "tool", "content": "Done."}]}
    items = [*ASK, made.to_dict(), said.to_dict(), result]
    assert_same_prompt(scripted, "/v1/responses", {"input": items}, chat)


def test_a_request_cannot_multiply_what_it_sends(scripted):
    members = [{"name": f"tool{number}"} for number in range(500)]
    namespace = {"type": "namespace", "name": "n" * 1000, "tools": members}
    error = call(scripted, "/v1/responses", {"input": "Hi", "tools": [namespace]}, KEY).error(400)
    assert error["param"] == "tools[0].name"

    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}] * 4096}
    turns = [*[calls] * 4, {"role": "tool", "content": "Done."}]
    error = call(scripted, CHAT, {"messages": turns}, KEY).error(400)
    assert "16385 calls and results exceed the limit of 16384" in error["message"]

    body = {"input": "Hi", "instructions": "Be brief.", "metadata": {"numbers": [0] * 100_000}}
    response = call(scripted, "/v1/responses", body, KEY).json()
    assert (response["instructions"], response["metadata"]) == ("Be brief.", {})


def test_a_message_keeps_to_its_stops_its_limit_its_format_and_its_beginning(scripted, messages):
    stopped = converse(messages, messages=ASK, stop_sequences=[" is h"])
    assert [block.text for block in stopped.content] == ["The word"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is h")
    assert converse(messages, messages=ASK, max_tokens=2).stop_reason == "max_tokens"
    parsed = messages.parse(model="m", max_tokens=99, messages=ASK, output_format=Mood)
    assert isinstance(parsed.parsed_output, Mood)
    begun = {"messages": [*ASK, {"role": "assistant", "content": "It is"}]}
    assert_same_prompt(scripted, "/v1/messages", begun, begun | {"continue_final_message": True})


def test_what_a_stateless_server_cannot_do_is_refused_in_each_dialects_form(scripted, messages):
    for fields, param in [
        ({"previous_response_id": "resp_1", "input": "Hi"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": "Hi", "text": {"format": {"type": "xml"}}}, "format.type"),
        ({}, "input"),
    ]:
        assert call(scripted, "/v1/responses", fields, KEY).error(400)["param"].endswith(param)
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].type") as refused:
        messages.create(model="m", max_tokens=1, messages=ASK, tools=[hosted])
    assert refused.value.body["type"] == "error"
    denied = call(scripted, "/v1/messages/count_tokens", {"messages": ASK})
    assert (denied.status, json.loads(denied.body)["type"]) == (401, "error")


@pytest.mark.parametrize("size", [4096, 5000, 300_000])
def test_a_full_context_is_named_as_agents_expect(scripted, size):
    def turns(letters):
        return [{"role": "user", "content": "a" * letters}]

    least = call(scripted, CHAT, {"messages": turns(1)}, KEY).json()["usage"]["prompt_tokens"]
    full = turns(size - least + 1)
    for route, body in [
        (CHAT, {"messages": full, "max_tokens": 32000}),
        ("/v1/responses", {"input": full, "stream": True}),
        ("/v1/completions", {"prompt": "a" * size}),
    ]:
        error = call(scripted, route, body, KEY).error(400)
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 4096 tokens" in error["message"]
    for route, words in [("/v1/messages", b"prompt is too long"), ("/api/chat", b"is 4096 tokens")]:
        reply = call(scripted, route, {"messages": full, "think": "x", "stream": False}, KEY)
        assert reply.status == 400 and words in reply.body


def test_a_history_of_any_shape_is_answered_with_all_its_text(scripted):
    def said(role, text, *parts):
        return {"role": role, "content": [{"type": "text", "text": text}, *parts]}

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    malformed = {"function": {"name": "run", "arguments": '{"cmd": "echo "t5""}'}}
    turns = [said("system", "t1"), said("developer", "t2"), said("user", "t3", image)]
    turns += [said("user", "t4") | {"images": ["AAAA"]}]
    turns += [{"role": "assistant", "tool_calls": [malformed]}, said("tool", "t6", image)]
    turns += [said("user", "t7", image), said("system", "t8")]
    prompt = call(scripted, "/apply-template", {"messages": turns}, KEY).json()["prompt"]
    places = [prompt.index(f"t{number}") for number in range(1, 9)]
    assert places == sorted(places) and prompt.count(NOTE) == 4
    for route in (CHAT, "/api/chat"):
        assert b"heron" in call(scripted, route, {"messages": turns}, KEY).body
    error = call(scripted, CHAT, {"messages": turns[:3]}, KEY).error(400)
    assert error["param"] == "messages[2].content[1].type"


def test_a_stream_that_fails_raises_in_each_client(tmp_path):
    write_scripted(tmp_path, REPLIES, context=1 << 17)
    flags = ["--device=cpu", "--threads=1", "--kv-cache-size=256MiB", "--drain-timeout=0"]
    endless = {"model": "m", "stream": True, "extra_body": {"logit_bias": {"0": 1000}}}
    with serve("--model", tmp_path, *flags) as server:
        first = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        second = anthropic.Anthropic(base_url=server.url, api_key="none")
        streams = {
            openai.APIError: first.responses.create(input=ASK, **endless),
            anthropic.APIError: second.messages.create(messages=ASK, max_tokens=1 << 17, **endless),
        }
        server.process.terminate()
        for error, stream in streams.items():
            with pytest.raises(error, match="stopping"):
                list(stream)
