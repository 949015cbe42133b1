"""The engine's promises on the real model, in process and through Triton."""

import contextlib
import random
import re
import statistics

import pytest
from load import await_sleep, figures, sent, settled
from servers import MODEL, oracle, serve, triton
from soak import soak
from tensors import STREAMING, client, expected
from wire import call, complete, eventually

REAL = ("--model", MODEL, "--device", "cpu")
PLAIN = ("--threads=1", "--no-prefix-cache", "--no-speculation")
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.05}
SETTINGS = [
    {"temperature": 0} | PENALTIES,
    {"temperature": 0.8, "top_p": 0.95, "sampling_seed": 7} | PENALTIES,
    {"temperature": 0},
]


@pytest.fixture(scope="module")
def scored():
    """700 tokens of code, and what `transformers` makes of them."""
    return expected("real", "smollm2.json")["scored"]["long"]


def answers(server, cases):
    """Sent as one batch. Each answer is its tokens with all their log-probabilities."""
    body = {
        "input_ids": [prompt for prompt, _ in cases],
        "sampling_params": [{"max_new_tokens": 72, "ignore_eos": True} | s for _, s in cases],
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 3,
    }
    results = [result["meta_info"] for result in call(server, "/generate", body).json()]
    assert all(len(result["output_token_logprobs"]) == 72 for result in results)
    return [{key: result[key] for key in result if key.endswith("logprobs")} for result in results]


def make_cases(tokens):
    """Each starts in one page of the CPU's cache, and ends in three."""
    return [(tokens[60 * i :][:60], settings) for i, settings in enumerate(SETTINGS)]


def check_one_answer(server, cases, alone, is_tight=True):
    """A tight cache has four pages."""
    assert answers(server, cases) == alone
    for _ in range(2):
        assert answers(server, cases[1:2]) == alone[1:2]
    totals = settled(server)
    assert (totals["preemptions_total"] > 0) == is_tight
    assert totals["cached_prompt_tokens_total"] >= 59
    assert totals["accepted_draft_tokens_total"] > 0


@pytest.fixture(scope="module")
def solo_runs(scored):
    cases = make_cases(scored["tokens"])
    with serve(*REAL, *PLAIN) as server:
        return cases, [answers(server, [case])[0] for case in cases]


@pytest.mark.parametrize(("start", "rows"), [(serve, 13), (triton, 61)])
def test_one_answer_in_a_crowd_preempted_cached_and_drafted(solo_runs, start, rows):
    flags = ["--threads=2", f"--max-batch-tokens={rows}", "--kv-cache-size=6MiB"]
    with start(*REAL, *flags) as server:
        check_one_answer(server, *solo_runs)


def test_one_answer_on_every_family():
    folders = sorted(path for path in oracle("families").iterdir() if path.is_dir())
    assert len(folders) > 12
    cases = make_cases(random.Random(1).choices(range(1, 500), k=180))
    for folder in folders:
        print(folder.name)
        flags = ["--model", folder, "--device=cpu"]
        # Steps as long as the cache keep the layers with a window in the usual pages.
        with serve(
            *flags, *PLAIN, f"--kv-cache-size={1 << 22}", "--max-batch-tokens=16384"
        ) as server:
            alone = [answers(server, [case])[0] for case in cases]
            bytes_per_token = (1 << 22) / figures(server)["kv_cache_capacity_tokens"]
        # With steps of 29 tokens, only the roomy cache gives windows pages of their own.
        flags += ["--threads=2", "--max-batch-tokens=29"]
        with serve(*flags, f"--kv-cache-size={1 << 22}") as server:
            check_one_answer(server, cases, alone, is_tight=False)
        # Beside four pages, a hybrid model has one state. The unit tests preempt those.
        if not folder.name.startswith(("qwen3_5", "qwen3_next")):
            with serve(*flags, f"--kv-cache-size={bytes_per_token * 260:.0f}") as server:
                check_one_answer(server, cases, alone)


@pytest.mark.parametrize("start", [serve, triton])
def test_prompt_logprobs_are_those_of_transformers_cold_and_cached(scored, start):
    def score(length, salt):
        prompt = scored["tokens"][:length]
        reply = complete(server, prompt, max_tokens=0, echo=True, logprobs=2, cache_salt=salt)
        logprobs = reply["choices"][0]["logprobs"]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, logprobs["token_logprobs"], logprobs["top_logprobs"]

    with start(*REAL, "--dtype=f32", "--max-batch-tokens=61", "--kv-cache-size=128MiB") as server:
        cached, *cold = score(700, "a")
        first, *ours = cold[0]
        assert (cached, first) == (0, None)
        assert statistics.mean(abs(a - b) for a, b in zip(ours, scored["f32"], strict=True)) < 2e-3
        assert score(700, "a") == (699, *cold)
        score(333, "b")
        assert score(700, "b") == (332, *cold)


def test_a_keystroke_and_an_accepted_suggestion_cost_only_their_new_tokens(server, scored):
    def suggest(prompt):
        settings = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": settings, "cache_salt": "keystrokes"}
        result = call(server, "/generate", body).json()
        return result["meta_info"]["cached_tokens"], result["output_ids"]

    prompt = scored["tokens"][:100]
    cached, suggestion = suggest(prompt)
    assert cached == 0
    assert suggest(prompt + suggestion)[0] == 107
    assert suggest([*prompt[:97], 11, 12])[0] == 97


def hold(stack, server, bodies):
    """Leaves the requests with the engine until the stack closes."""
    for body in bodies:
        stack.enter_context(sent(server, {"ignore_eos": True, "max_tokens": 2000} | body))

    def are_in():
        now = figures(server)
        return now["requests_running"] + now["requests_queued"] == len(bodies)

    eventually(are_in)


def requests_ended(server):
    """Triton's own statistics are current, where the figures that it is given lag."""
    if not server.metrics:
        return sum(n for name, n in figures(server).items() if name.startswith("requests_finished"))
    with client(server) as triton_client:
        [model] = triton_client.get_inference_statistics(STREAMING).model_stats
    return model.inference_stats.success.count + model.inference_stats.fail.count


@pytest.mark.parametrize("stream", [True, False])
def test_24_clients_that_hang_up_are_gone_in_16_steps_and_the_server_sleeps(server, stream):
    before, ended = settled(server), requests_ended(server)
    with contextlib.ExitStack() as clients:
        hold(clients, server, [{"prompt": [100 + i], "stream": stream} for i in range(24)])
        eventually(
            lambda: figures(server)["prompt_tokens_total"] == before["prompt_tokens_total"] + 24
        )
    # This takes a step for each token, since no draft can guess a random one.
    complete(server, [99], max_tokens=16, ignore_eos=True, temperature=100, seed=1)
    assert requests_ended(server) == ended + 25
    await_sleep(server)
    cancelled = "requests_finished_total cancelled"
    assert settled(server)[cancelled] == before[cancelled] + 24


def test_queued_and_half_computed_prompts_end_when_their_clients_go(server):
    before = settled(server)
    with contextlib.ExitStack() as clients:
        hold(clients, server, [{"prompt": [200 + i] * 6000, "stream": i < 2} for i in range(4)])
        assert figures(server)["requests_queued"] > 0
    assert settled(server)["prompt_tokens_total"] == before["prompt_tokens_total"]


def test_a_busy_engine_logs_its_load(server):
    line = (
        r"\d+ running, \d+ queued; \d+ tokens held, \d+% of the cache; cache hits \d+%; "
        r"drafts accepted \S+; \d+ preempted; [1-9]\d* tokens/s computed, \d+ generated"
    )
    eventually(lambda: complete(server, "import", max_tokens=4) and re.search(line, server.log()))


@pytest.mark.parametrize(
    ("through_triton", "hybrid"), [(False, False), (True, False), (False, True)]
)
def test_a_short_soak(through_triton, hybrid):
    soak(requests=400, clients=32, through_triton=through_triton, hybrid=hybrid)
