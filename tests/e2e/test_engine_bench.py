"""`wingbeat bench serving` and scripts/compare-peers, on a tiny model. No time is asserted."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from editing import module
from servers import ROOT, WINGBEAT, free_ports, oracle, serve

# Requests, and the tokens that they make.
SIZES = {
    "burst": (6, 2942),
    "single": (1, 500),
    "prefill": (1, 1),
    "typing": (30, 720),
    "sampled-in-turn": (6, 1200),
    "sampled-together": (6, 1200),
    "sweep-50": (5, 160),
    "sweep-200": (5, 160),
    "copying": (3, 600),
    "lines": (36, 576),
    "noise": (3, 600),
}


def run(*command):
    return subprocess.run([str(part) for part in command], capture_output=True, text=True)


def bench(url, *flags):
    return run(WINGBEAT, "bench", "serving", "--url", url, *flags)


@pytest.fixture(scope="module")
def url(tiny_flags):
    with serve(*tiny_flags, "--api-key=sesame") as server:
        yield server.url


def test_every_workload_has_its_size_and_its_figures(url, tiny_model, tmp_path):
    workloads = ",".join(dict.fromkeys(name.partition("-")[0] for name in SIZES))
    done = bench(
        f"{url}/v1/",
        *("--api-key=sesame", "--tokenizer", tiny_model, "--workloads", workloads, "--seed=1"),
        *("--rates=50,200", "--requests=5", "--json", tmp_path / "results.json"),
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    rows = {row["workload"]: row for row in results}
    assert {name: (row["requests"], row["output_tokens"]) for name, row in rows.items()} == SIZES
    assert [line.split()[0] for line in done.stdout.splitlines()[3:]] == list(SIZES)
    prompts = [rows[name]["prompt_tokens"] for name in ("burst", "single", "prefill")]
    assert prompts == [6016, 135, 1600]
    assert rows["burst"]["cached_tokens"] < 300
    assert rows["typing"]["cached_tokens"] > 30 * 1390
    assert all(0 < row["ttft_ms"]["median"] <= row["latency_ms"]["median"] for row in results)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Its last commit adds a few lines in the middle of a long file."""
    folder, lines = tmp_path_factory.mktemp("repository"), module(0)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    for text in (lines[:600] + lines[606:], lines):
        (folder / "long file.py").write_text("".join(text), newline="\r\n")
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message=edit"], check=True)
    return folder


def test_the_editors_workloads_go_to_infill_and_hit_the_cache(repository, tmp_path):
    model, path = oracle("tiny-editor"), tmp_path / "results.json"
    with serve("--model", model, "--device=cpu", "--editor-context=2048") as server:
        flags = ("--tokenizer", model, "--workloads=editing,crowding", "--seed=1", "--json", path)
        done = bench(server.url, *flags, "--repo", repository, "--pause=1")
    assert done.returncode == 0, done.stderr
    rows = json.loads(path.read_text())["results"]
    assert [row["workload"] for row in rows] == [
        *(f"editing-{window}" for window in ("lines", "characters", "whole")),
        *(f"beside-{load}" for load in ("nothing", "prompt", "editor", "bodies")),
        *(f"beside-{load}" for load in ("regex", "grammar", "compiling")),
    ]
    assert all(row["median_prompt_tokens"] >= 1200 for row in rows)
    for computed in (row["computed_by_action"] for row in rows[:3]):
        assert computed["open_file"]["tokens"] >= 1200 and computed["type"]["median"] <= 4
    assert all(row["p80_computed_tokens"] <= 32 for row in rows[3:])
    assert len({row["output_hash"] for row in rows[3:]}) == 1


def test_a_comparison_gives_a_peer_wingbeats_limit_on_an_editors_prompt(repository, tmp_path):
    peer = 'peer=echo "told $EDITOR_PROMPT"; "$WINGBEAT" serve --model "$MODEL" --port "$PORT"'
    done = run(
        *(ROOT / "scripts/compare-peers", "--model", oracle("tiny-editor"), "--out", tmp_path),
        *(
            "--rounds=1",
            "--workloads=editing",
            f"--repo={repository}",
            "--revision=HEAD",
            peer,
            "wingbeat",
        ),
    )
    assert done.returncode == 0, done.stderr
    assert "told 2048\n" in (tmp_path / "peer.log").read_text()
    assert (tmp_path / "table.md").read_text().count("editing-") >= 3


def test_a_benchmark_that_cannot_run_says_why(url, tiny_model, tmp_path):
    known = ("--api-key=sesame", "--tokenizer", tiny_model)
    for done, cause in [
        (bench(f"127.0.0.1:{free_ports(1)[0]}"), "cannot reach the server"),
        (bench(url), "answered 401"),
        (bench(url, "--api-key=sesame"), "--tokenizer"),
        (bench(url, "--api-key=sesame", "--code", tmp_path), "has no source file"),
        (bench(url, *known, "--json", tmp_path / "no/results.json"), "cannot write"),
        (bench(url, "--rates=0"), "use a number from"),
    ]:
        assert done.returncode != 0 and cause in done.stderr, done.stderr
        assert "burst" not in done.stdout


def test_a_comparison_rotates_its_servers_and_draws_them(tiny_model, tmp_path):
    compare = [ROOT / "scripts/compare-peers", "--model", tiny_model, "--out", tmp_path]
    peer = 'a<b="$WINGBEAT" serve --model "$MODEL" --port "$PORT" --threads 1 --no-prefix-cache'
    done = run(*compare, "--threads=1", "--rounds=2", "--workloads=single,lines", "wingbeat", peer)
    assert done.returncode == 0, done.stderr
    rounds = json.loads((tmp_path / "results.json").read_text())["rounds"]
    assert [list(each) for each in rounds] == [["wingbeat", "a<b"], ["a<b", "wingbeat"]]
    assert (
        rounds[0]["a<b"]["lines"]["prompt_tokens"]
        == rounds[0]["wingbeat"]["lines"]["prompt_tokens"]
    )
    assert (tmp_path / "table.md").read_text().count("×") == 3
    assert list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()).count("a<b") == 3

    failed = run(*compare, "broken=exit 1")
    assert failed.returncode == 1 and "stopped before it was ready" in failed.stderr


def test_a_comparison_refuses_servers_that_do_unequal_work(tiny_model, tmp_path):
    bytewise = shutil.copytree(tiny_model, tmp_path / "bytewise")
    tokenizer = json.loads((bytewise / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (bytewise / "tokenizer.json").write_text(json.dumps(tokenizer))
    done = run(
        *(ROOT / "scripts/compare-peers", "--model", tiny_model, "--out", tmp_path, "--threads=1"),
        *("--workloads=single", "wingbeat"),
        f'peer="$WINGBEAT" serve --model "{bytewise}" --port "$PORT" --threads 1',
    )
    assert done.returncode == 1 and "single into unequal tokens" in done.stderr, done.stderr
    assert not (tmp_path / "results.json").exists()
