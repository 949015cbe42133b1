"""Bad requests are refused quickly and by name, in bounded memory, and harm no other request."""

import contextlib
import json
import random
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from load import Work, figures, sent
from servers import serve, triton
from wire import COMPLETIONS, ENDLESS, begin, call, complete, eventually, joined, metrics, text

MEMORY_CAP = ("prlimit", f"--data={1 << 30}")
MEGABYTE = 1 << 20
GOOD = {"prompt": "def", "max_tokens": 200, "seed": 1, "ignore_eos": True, "stream": True}

# Each is a body, or fields to add to a good one, and a phrase that the error must hold.
BAD = {
    "empty": (b"", "not valid JSON"),
    "cut JSON": (b'{"prompt": "a', "not valid JSON"),
    "bad UTF-8": (b'{"prompt": "\xff"}', "not UTF-8"),
    "UTF-16": ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    "cut escape": (rb'{"prompt": "\ud83d\u', "not valid JSON"),
    "not an object": (b"[]", "JSON object"),
    "NaN": (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
    "beyond a double": (b'{"prompt": "a", "top_p": 1e999}', "out of range"),
    "nesting": (b'{"a":' + b"[" * MEGABYTE, "nesting"),
    "many values": (b'{"prompt": [' + b"1," * 3 * MEGABYTE + b"1]}", "values exceed"),
    "no prompt": ({"prompt": None}, "prompt: is required"),
    "no tokens": ({"prompt": []}, "prompt"),
    "ragged prompts": ({"prompt": [1, [2]]}, "prompt: must be"),
    "negative id": ({"prompt": [-1]}, "prompt: must be"),
    "huge id": ({"prompt": [1 << 40]}, "prompt: must be"),
    "id outside": ({"prompt": [512]}, "outside the vocabulary"),
    "many ids": ({"prompt": [1] * 500_000}, "the prompt has 500000"),
    "many prompts": ({"prompt": ["a"] * 257}, "257 prompts"),
    "a megabyte with no space": ({"prompt": "a" * MEGABYTE}, "prompt's 1048576 bytes"),
    "the most that is tokenised": ({"prompt": "self" * 65536}, "context length is 4096"),
    "one suffix for many prompts": ({"prompt": ["a"] * 256, "suffix": "a" * MEGABYTE}, "suffix"),
    "a suffix for ids": ({"prompt": [1], "suffix": "a"}, "suffix"),
    "negative length": ({"max_tokens": -2}, "max_tokens"),
    "fractional length": ({"max_tokens": 1.5}, "max_tokens"),
    "long": ({"max_tokens": 4096}, "max_tokens"),
    "huge length": ({"max_tokens": 1 << 64}, "max_tokens"),
    "no choices": ({"n": 0}, "n: must be at least 1"),
    "many choices": ({"prompt": ["a", "b"], "n": 129}, "258 sequences"),
    "huge n": ({"n": (1 << 32) - 1}, "sequences exceed"),
    "best of too few": ({"n": 2, "best_of": 1}, "best_of"),
    "best of a stream": ({"best_of": 2, "stream": True}, "best_of"),
    "much context": ({"extra": {"context": ["a"] * 4097}}, "extra.context: 4097"),
    "many stops": ({"stop": ["a"] * 129}, "stop: 129 strings"),
    "long stop": ({"stop": "a" * 1025}, "stop: 1025 bytes"),
    "stop of numbers": ({"stop": [1]}, "stop: must be"),
    "many alternatives": ({"logprobs": 21}, "logprobs: 21"),
    "many scores": ({"logprobs": 20, "n": 256, "max_tokens": 4000}, "logprobs"),
    "many biases": ({"logit_bias": [[1, 1]] * 4097}, "logit_bias: 4097"),
    "bias outside": ({"logit_bias": {"512": 1}}, "logit_bias"),
    "bias of a word": ({"logit_bias": {"a": 1}}, "logit_bias"),
    "many stop ids": ({"stop_token_ids": [1] * 20_000}, "stop_token_ids"),
    "negative temperature": ({"temperature": -1}, "temperature"),
    "beyond a float": ({"temperature": 1e300}, "temperature"),
    "a long string for a number": ({"top_p": "1" * MEGABYTE}, "top_p: must be a number"),
    "no repetition penalty": ({"repetition_penalty": 0}, "repetition_penalty"),
    "huge seed": ({"seed": 1 << 70}, "seed"),
    "long salt": ({"cache_salt": "a" * 1025}, "cache_salt"),
    "a salt for many prompts": ({"prompt": ["a"] * 256, "cache_salt": "a" * 7 * MEGABYTE}, "salt"),
    "a long echo": ({"prompt": "a" * MEGABYTE, "suffix": "", "echo": True, "n": 256}, "prompt"),
    "a string for a flag": ({"stream": "yes"}, "stream"),
    "a bad nested field": ({"extra": {"next_indent": "a"}}, "extra.next_indent"),
}


@pytest.fixture(scope="module", params=[serve, triton])
def capped(request, tiny_flags):
    """A server under a memory cap, beside which one good stream follows another."""
    with request.param(*tiny_flags, under=MEMORY_CAP) as server, ThreadPoolExecutor(1) as pool:
        usual, over = joined(call(server, COMPLETIONS, GOOD).events()), threading.Event()

        def keep_streaming():
            while not over.is_set():
                assert joined(call(server, COMPLETIONS, GOOD).events()) == usual

        streams = pool.submit(keep_streaming)
        yield server
        over.set()
        streams.result()


@pytest.fixture(scope="module")
def quickly(capped):
    """Sends a request, which must cost less than tokenising 2 MB of words does.

    The good streams count too, so a request that waits while they run has a cost as well.
    """
    letters = random.Random(1)
    prompts = ["".join(letters.choices("abcdefg ", k=MEGABYTE // 4)) for _ in range(8)]
    with Work(capped) as allowed:
        for prompt in prompts:
            refusal = call(capped, COMPLETIONS, {"prompt": prompt}).error(400)
            assert "context length is 4096" in refusal["message"]

    def send(body, path=COMPLETIONS):
        data = body if isinstance(body, bytes) else json.dumps({"prompt": "a"} | body).encode()
        with Work(capped) as work:
            reply = call(capped, path, data)
        assert work.amount < allowed.amount
        return reply

    return send


@pytest.mark.parametrize("name", BAD)
def test_a_bad_body_is_refused_with_its_cause(quickly, name):
    body, cause = BAD[name]
    assert cause in quickly(body).error(400)["message"]


def test_a_salt_is_limited_before_a_batch_copies_it(quickly):
    body = {"text": "a", "cache_salt": "a" * 7 * MEGABYTE, "sampling_params": [{}] * 4096}
    assert quickly(body, "/generate").error(400)["param"] == "cache_salt"


def test_a_body_past_the_limit_is_refused(quickly):
    assert "8388608 bytes" in quickly(b" " * 20 * MEGABYTE).error(413)["message"]


def test_too_many_messages_and_too_long_a_head_are_refused(capped, quickly):
    body = {"messages": [{"role": "user", "content": "a"}] * 4097}
    assert "4097 entries" in quickly(body, "/v1/chat/completions").error(400)["message"]
    assert call(capped, "/health", None, {"Padding": "a" * (64 << 10)}).status == 431


def test_a_stream_does_not_wait_for_large_prompts_to_be_tokenised(capped):
    with contextlib.ExitStack() as stack:
        # Each takes far longer to tokenise than to send, and is then refused.
        bodies = [{"prompt": f"{index} " + "self" * 65000} for index in range(24)]
        large = [stack.enter_context(sent(capped, body)) for body in bodies]
        assert joined(call(capped, COMPLETIONS, GOOD | {"max_tokens": 8}).events())
        answered, _, _ = select.select([each.sock for each in large], [], [], 0)
        assert len(answered) < len(large)
        assert {each.getresponse().status for each in large} == {400}


def test_a_wrong_route_or_method_says_what_is_right(capped, quickly):
    assert COMPLETIONS in quickly({}, "/completions").error(404)["message"]
    assert COMPLETIONS in quickly({}, "/v1/engines/codegen").error(404)["message"]
    assert "POST" in call(capped, COMPLETIONS).error(405)["message"]


def test_what_editors_can_really_send_is_served(capped):
    assert call(capped, COMPLETIONS, b'\xef\xbb\xbf{"prompt": "a\\u0000", "seed": 2.0}\r\n').json()
    assert call(capped, "//v1/engines/owner/model/completions/", {"prompt": "[" * 100}).json()
    for file in ("a" * MEGABYTE, " " * MEGABYTE, "🐦" * 300_000, "<|fim_middle|>" * 80_000):
        assert complete(capped, file, suffix=file, max_tokens=2)["usage"]["prompt_tokens"] < 4096


def test_half_of_an_emoji_is_read_as_the_replacement_character(capped):
    for sent_text, read in [
        ("\ud83d", "\ufffd"),
        ("\ude00\ud83d\ud83d\ude00\n", "\ufffd\ufffd😀\n"),
        (r"\ud83d", r"\ud83d"),
    ]:
        assert text(capped, sent_text, echo=True, max_tokens=0) == read


def test_many_large_bodies_at_once_stay_within_the_cap(capped):
    body = json.dumps({"prompt": [1] * 100_000, "padding": "a" * 7 * MEGABYTE}).encode()
    with ThreadPoolExecutor(48) as pool:
        statuses = {
            r.status for r in pool.map(lambda _: call(capped, COMPLETIONS, body), range(48))
        }
    assert 400 in statuses and statuses <= {400, 503}


def test_the_largest_answer_stays_within_the_cap(capped):
    reply = complete(capped, [[7] * 1500] * 16, max_tokens=0, echo=True, logprobs=20)
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [1500] * 16


def test_requests_that_would_hold_too_much_together_are_turned_away(tiny_flags):
    body = ENDLESS | {"n": 6, "logprobs": 20}
    with serve(*tiny_flags, under=MEMORY_CAP) as server, contextlib.ExitStack() as stack:
        statuses = [stack.enter_context(begin(server, COMPLETIONS, body)).status for _ in range(17)]
        assert statuses == [200] * 16 + [503]
        assert joined(call(server, COMPLETIONS, GOOD).events())


def sequences_in(server):
    now = figures(server)
    return now["requests_running"] + now["requests_queued"]


@pytest.mark.parametrize("start", [serve, triton])
def test_a_full_queue_answers_503_and_hanging_up_empties_it(start, tiny_flags):
    flags = (*tiny_flags, "--max-requests", 200)
    with start(*flags) as server:
        with begin(server, COMPLETIONS, ENDLESS | {"n": 200}) as response:
            assert response.status == 200
            short = {"prompt": "a", "max_tokens": 1, "stream": True}
            # Triton takes the choices one by one, and a request among them would displace one.
            eventually(lambda: sequences_in(server) == 200)
            assert call(server, "/v1/engines/codegen/completions", short).status == 200
            reply = call(server, COMPLETIONS, short)
            assert "queue is full" in reply.error(503)["message"]
            assert reply.headers["Retry-After"] == "1"
        eventually(lambda: call(server, COMPLETIONS, {"prompt": "a", "n": 200}).status == 200, 10)


def test_clients_that_stall_are_dropped(tiny_flags):
    with serve(*tiny_flags, "--client-timeout", 1) as server, contextlib.ExitStack() as stack:

        def send(data):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(60)
            client.connect(("127.0.0.1", int(server.url.rsplit(":", 1)[1])))
            client.sendall(data)
            return client

        body = json.dumps(ENDLESS | {"n": 256}).encode()
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        in_head, in_body = send(head[:20].encode()), send(head.encode() + body[:9])
        assert in_head.recv(100) == b"" and b" 408 " in in_body.recv(100)
        send(head.encode() + body)
        eventually(lambda: metrics(server)["wingbeat_requests_finished_total cancelled"] > 0)
        eventually(lambda: metrics(server)["wingbeat_kv_cache_held_tokens"] == 0)
