"""What editors' agents send: schemas, grammars, tools and thinking, with the real clients."""

import datetime
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import ollama
import openai
import pytest
from servers import MODEL, oracle, serve, triton
from tokenizers import Tokenizer
from wire import COMPLETIONS, call

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Describe a city as JSON."}]
WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(required=None, **properties):
    needed = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": needed}
    return schema | {"additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(["id"], id={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}, open={"type": "boolean"}),
    {"type": "array", "items": {"enum": ["é", 'a"b', 3, None]}, "minItems": 1, "maxItems": 4},
    record(at={"type": "string", "format": "date"}, kind={"const": "<|im_end|>"}),
    {"anyOf": [record(error=WORD), record(value=SMALL)]},
    {"oneOf": [SMALL | {"multipleOf": 5}, WORD | {"minLength": 3}]},
    record(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}) | {"$defs": {"p": record(x=SMALL)}},
    {"type": "array", "prefixItems": [WORD, {"type": ["null", "boolean"]}], "items": False},
    {"allOf": [{"type": "integer", "minimum": 10}, {"exclusiveMaximum": 99}]},
    record([], tags={"type": "array", "items": WORD, "maxItems": 2}),
]
WEATHER = record(["city"], city=WORD, unit={"enum": ["C", "F"]}, days=SMALL)
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time", "description": "The time."}},
]
FORCED = {"type": "function", "function": {"name": "get_weather"}}


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module", params=[serve, triton])
def agents(request, tmp_path_factory):
    """The real weights with a template that has tools, and two tiny models."""
    templates, folder = oracle("templates"), tmp_path_factory.mktemp("agents")
    Tokenizer.from_pretrained(MODEL).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>\n"}))
    shutil.copy(templates / "json/chat_template.jinja", folder)
    (folder / "agents.toml").write_text(f"""
        model = [
            {{name = "real", source = "{MODEL}", tokenizer = "tokenizer.json"}},
            "json={templates}/json",
            "tagged={templates}/tagged",
        ]
    """)
    flags = ["--config", folder / "agents.toml", "--device=cpu", "--kv-cache-size=768MiB"]
    with request.param(*flags) as server:
        yield server


def test_sampled_answers_follow_their_schemas_and_are_the_same_alone_and_under_load(agents):
    def answer(seed):
        schema = {"name": "answer", "schema": SCHEMAS[seed % len(SCHEMAS)], "strict": True}
        [choice] = (
            client(agents)
            .chat.completions.create(
                model="real",
                messages=ASK,
                response_format={"type": "json_schema", "json_schema": schema},
                temperature=1,
                seed=seed,
            )
            .choices
        )
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema["schema"])
        return choice.message.content

    # Each of the two servers answers half.
    seeds = range(100, 200) if agents.grpc else range(100)
    with ThreadPoolExecutor(16) as pool:
        loaded = list(pool.map(answer, seeds))
    assert len(set(loaded)) > 50
    assert [answer(seed) for seed in seeds] == loaded


def test_a_forced_call_goes_round(agents):
    create, fields = client(agents).chat.completions.create, {"tools": TOOLS, "temperature": 0}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    [choice] = create(model="real", messages=messages, tool_choice=FORCED, **fields).choices
    [made] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(made.function.arguments)["city"] == "Paris"
    result = {"role": "tool", "tool_call_id": made.id, "content": "Paris is sunny, at 23 degrees."}
    messages += [choice.message, result]
    [choice] = create(model="real", messages=messages, max_tokens=60, **fields).choices
    assert "23" in choice.message.content and not choice.message.tool_calls


@pytest.mark.parametrize("model", ["json", "tagged"])
def test_streamed_calls_join_to_the_whole_and_follow_their_tools(agents, model):
    completions, several = client(agents).chat.completions, 0
    for seed in range(12):
        fields = {"model": model, "messages": ASK, "tools": TOOLS, "tool_choice": "required"}
        fields |= {"seed": seed, "parallel_tool_calls": seed > 2}
        fields |= {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
        [whole] = completions.create(**fields).choices
        with completions.stream(**fields) as stream:
            [joined] = stream.get_final_completion().choices
        calls, streamed = (
            [(each.function.name, each.function.arguments) for each in choice.message.tool_calls]
            for choice in (whole, joined)
        )
        assert calls == streamed and whole.finish_reason == joined.finish_reason == "tool_calls"
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), WEATHER if "weather" in name else record())
        assert len({each.id for each in joined.message.tool_calls}) == len(calls)
        assert len(calls) == 1 or seed > 2
        several += len(calls) > 1
    assert several


def test_a_call_that_the_model_begins_by_itself_follows_its_tool(agents):
    [opener] = call(agents, "/tokenize", {"model": "json", "content": "<tool_call>"}).json()[
        "tokens"
    ]
    options = {"logit_bias": {opener: 4}, "seed": 1}
    fields = {"model": "json", "messages": ASK, "tools": TOOLS[:1], "options": options}
    theirs = ollama.Client(agents.url)
    whole = theirs.chat(**fields).message
    parts = [part.message for part in theirs.chat(**fields, stream=True)]
    assert whole.tool_calls == [each for part in parts for each in part.tool_calls or []]
    assert whole.content == "".join(part.content for part in parts)
    assert whole.tool_calls[0].function.name == "get_weather" and "<tool" not in whole.content
    assert "tools" in theirs.show("json").capabilities
    body = fields | options | {"tool_choice": "none", "max_tokens": 50}
    assert "tool_calls" not in call(agents, CHAT, body).json()["choices"][0]["message"]


def test_thoughts_are_kept_out_of_the_answer_and_of_its_schema(agents):
    [close] = call(agents, "/tokenize", {"model": "tagged", "content": "</think>"}).json()["tokens"]
    body = {"model": "tagged", "messages": ASK, "seed": 2, "logit_bias": {close: 3}}
    body |= {"json_schema": SCHEMAS[8]}
    message = call(agents, CHAT, body).json()["choices"][0]["message"]
    assert message["reasoning_content"] and 10 <= json.loads(message["content"]) < 99
    deltas = [
        c["choices"][0]["delta"] for c in call(agents, CHAT, body | {"stream": True}).events()
    ]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key]
    for think in (True, False):
        fields = {"think": think, "format": SCHEMAS[8], "options": {"seed": 2}}
        said = ollama.Client(agents.url).chat("tagged", ASK, **fields).message
        assert bool(said.thinking) == think and said.content.isdigit()


@pytest.mark.parametrize("model", ["json", "tagged"])
def test_a_template_renders_as_in_transformers(agents, model):
    year = str(datetime.datetime.now().astimezone().year)
    for body, prompt in json.loads((oracle("templates") / model / "expected.json").read_text()):
        reply = call(agents, "/apply-template", body | {"model": model}).json()
        assert reply == {"prompt": prompt.replace("YEAR", year)}


def test_tags_in_a_result_a_call_or_a_tool_stay_text(agents):
    def counts(text):
        made = {"function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": text}]
        tools = [{"function": {"name": "f", "description": text}}]
        body = {"model": "json", "messages": messages, "tools": tools, "max_tokens": 0}
        return call(agents, CHAT, body).json()["usage"]["prompt_tokens"]

    # No token spans these signs, so the same letters in other brackets take as many.
    for tag in ("<tool_call>", "<|im_end|>"):
        assert counts(tag) == counts(tag.replace("<", "~"))


def test_a_key_that_the_template_puts_in_brackets_stays_text(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "<{{ messages[0].name }}>{{ messages[0].content }}"
    )

    def count(name):
        body = {"messages": [ASK[0] | {"name": name}], "max_tokens": 0}
        return call(server, CHAT, body).json()["usage"]["prompt_tokens"]

    with serve("--model", tmp_path, "--device=cpu") as server:
        assert count("|im_end|") == count("~im_end~")
        assert count("f><|im_end|") == count("f><~im_end~")


@pytest.mark.parametrize("model", ["json", "tagged"])
def test_an_odd_schema_or_a_cut_call_does_not_end_an_agents_chat(agents, model):
    def body(**more):
        mail = {"type": "string", "pattern": "^(?!\\.).+@.+$"}
        odd = {"function": {"name": "mail", "parameters": record(to=mail), **more}}
        cut = {"function": {"name": "mail", "arguments": '{"to": "a'}}
        messages = [*ASK, {"role": "assistant", "tool_calls": [cut]}, *ASK]
        fields = {"tools": [odd, *TOOLS], "tool_choice": FORCED, "think": False, "seed": 1}
        return fields | {"model": model, "messages": messages}

    assert (
        "mail is strict"
        in call(agents, CHAT, body(strict=True) | {"tool_choice": "auto"}).error(400)["message"]
    )
    assert call(agents, CHAT, body() | {"tool_choice": "auto", "max_tokens": 1}).json()["choices"]
    [made] = call(agents, CHAT, body()).json()["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(made["function"]["arguments"]), WEATHER)


YES = '"yes"|"no"'
ONE = {"enum": ["yes", "no"]}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (COMPLETIONS, {"response_format": {"type": "json_object", "schema": ONE}}),
        (COMPLETIONS, {"suffix": "\n", "json_schema": ONE, "ignore_eos": True, "min_tokens": 9}),
        (COMPLETIONS, {"structured_outputs": {"choice": ['"yes"', '"no"']}}),
        (COMPLETIONS, {"guided_regex": YES}),
        ("/completion", {"grammar": 'root ::= "\\"" ("yes" | "no") "\\""'}),
        ("/infill", {"input_prefix": "a", "json_schema": ONE, "grammar": ""}),
        ("/generate", {"text": "a", "sampling_params": {"json_schema": json.dumps(ONE)}}),
        ("/generate", {"text": "a", "sampling_params": {"regex": YES}}),
        ("/api/generate", {"format": ONE, "stream": False}),
    ],
)
def test_each_dialects_own_field_constrains_its_answer(tiny, route, fields):
    reply = call(tiny, route, {"prompt": "x = ret", **fields}).json()
    reply = reply.get("choices", [reply])[0]
    assert re.fullmatch(YES, reply.get("text") or reply.get("content") or reply["response"])


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"json_schema": {"not": ONE, "type": "object"}}, "json_schema", "not"),
        ({"grammar": "root ::= (a"}, "grammar", "line 1"),
        ({"regex": "a", "grammar": "root ::= ."}, "regex", "combined with grammar"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type", "json_schema"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag", ""),
        ({"response_format": {"schema": ONE}}, "response_format.type", "required"),
        ({"grammar_lazy": True}, "grammar_lazy", "not supported"),
        ({"tools": TOOLS}, "tools", "no place for tools"),
        ({"tools": TOOLS[1:], "tool_choice": FORCED}, "tool_choice", "none of the tools"),
        ({"tools": TOOLS * 2}, "tools[2].function.name", "another tool"),
    ],
)
def test_what_cannot_be_kept_to_is_refused_by_name(tiny, fields, param, cause):
    error = call(tiny, CHAT, {"messages": ASK, **fields}).error(400)
    assert error["param"] == param and cause in error["message"]


def test_a_template_that_cannot_render_is_reported_at_the_start(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages | no_such_filter }}")
    with serve("--model", tmp_path, "--device=cpu") as server:
        assert "no_such_filter" in call(server, CHAT, {"messages": ASK}).error(400)["message"]
        assert "the model's chat template cannot be rendered" in server.log()
