"""Many clients send mixed requests to a tiny model with a tight cache, and 45% of them hang up.

Every finished answer must equal its solo run, memory must stay flat, and no page may leak.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from load import resident_bytes, sent, settled
from servers import ROOT, Server, oracle, serve, triton
from wire import COMPLETIONS, Json, call, complete, joined

HANG_UPS = 0.45
# Memory is read after each part of the run. The first three fill the caches and the allocator.
PARTS = 10
MIB = 1 << 20
MOST_GROWTH = 8 * MIB
CODE = (ROOT / "tests/oracle/sample.txt").read_text()


def random_body(rng: random.Random) -> Json:
    """Prompts are cut from a few places in one file, so they overlap as an editor's do."""
    start = rng.randrange(0, 1200, 200)
    end = start + rng.randint(1, 700)
    body = {
        "prompt": CODE[start:end],
        "max_tokens": rng.choice([1, 16, 60, 150]),
        "temperature": rng.choice([0, 0, 0.7, 1.2]),
        "seed": rng.randrange(1 << 32),
    }
    extras: list[Json] = [
        {"n": 3},
        {"logprobs": rng.randint(0, 5)},
        {"echo": True, "logprobs": 1},
        {"suffix": CODE[end : end + 100]},
        {"stop": ["\n", "e "]},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.02},
        {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.1},
        {"logit_bias": {str(rng.randrange(70, 90)): 9 for _ in range(3)}},
        # Enough to outgrow the cache with no other request's help.
        {"n": 8, "max_tokens": 150, "temperature": 1, "ignore_eos": True},
        {"cache_salt": rng.choice("ab")},
    ]
    for extra in rng.sample(extras, rng.randint(0, 3)):
        body |= extra
    if "suffix" in body:
        body.pop("echo", None)
    return body


def hang_up(server: Server, body: Json, rng: random.Random) -> None:
    """At once, a little later, or part of the way through a stream."""
    with sent(server, body) as connection:
        if body["stream"] and rng.random() < 0.6:
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                response.read(rng.randint(1, 1000))
        else:
            time.sleep(rng.choice([0, rng.random() * 0.05]))


def act(server: Server, cases: list[tuple[Json, Json]], seed: int) -> bool:
    """Makes one request, and says whether it was seen to its end."""
    rng = random.Random(seed)
    body, expected = rng.choice(cases)
    body = body | {"stream": rng.random() < 0.7}
    if rng.random() < HANG_UPS:
        hang_up(server, body, rng)
        return False
    reply = call(server, COMPLETIONS, body)
    choices = joined(reply.events()) if body["stream"] else reply.json()["choices"]
    assert choices == expected, f"{body} got {choices}, and alone {expected}"
    return True


def check_engine(server: Server) -> None:
    totals = settled(server)
    for name in [
        "cached_prompt_tokens_total",
        "accepted_draft_tokens_total",
        "preemptions_total",
        "requests_finished_total cancelled",
    ]:
        print(f"{name}: {totals[name]:.0f}")
        assert totals[name] > 0, f"the load was too light: {name} is 0"
    assert totals["requests_finished_total error"] == 0, server.log()
    # This would wait for ever for a page that had leaked.
    complete(server, [7] * (int(totals["kv_cache_capacity_tokens"]) - 1), max_tokens=1)


def soak(requests: int, clients: int, through_triton: bool, hybrid: bool, seed: int = 1) -> int:
    """Returns how much memory grew, which means something only in a run of thousands."""
    model, cache = ("tiny-hybrid", "1MiB") if hybrid else ("tiny-llama", "256KiB")
    flags = ["--model", oracle(model), "--device", "cpu", "--kv-cache-size", cache]
    rng = random.Random(seed)
    bodies = [random_body(rng) for _ in range(min(500, requests // 5))]
    with serve(*flags, "--threads", 1, "--no-prefix-cache", "--no-speculation") as alone:
        cases = [(body, call(alone, COMPLETIONS, body).json()["choices"]) for body in bodies]

    start = triton if through_triton else serve
    with start(*flags) as server, ThreadPoolExecutor(clients) as pool:
        finished, memory = 0, []
        for part in range(1, PARTS + 1):
            seeds = [rng.getrandbits(64) for _ in range(requests // PARTS)]
            finished += sum(pool.map(lambda each: act(server, cases, each), seeds))
            memory.append(resident_bytes(server))
            print(
                f"{part * len(seeds)} requests, {finished} finished and equal to their solo runs; "
                f"{memory[-1] / MIB:.1f} MiB resident",
                flush=True,
            )
        check_engine(server)
    return min(memory[-2:]) - max(memory[:3])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--triton", action="store_true", help="go through real Triton")
    parser.add_argument("--hybrid", action="store_true", help="take a model with recurrent layers")
    options = parser.parse_args()
    if options.requests < 100 or options.clients < 1:
        parser.error("a soak needs at least 100 requests and one client")
    growth = soak(options.requests, options.clients, options.triton, options.hybrid, options.seed)
    assert growth < MOST_GROWTH, f"memory grew by {growth / MIB:.1f} MiB"
    print("passed")


if __name__ == "__main__":
    main()
