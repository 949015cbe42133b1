"""Suggestions that can be accepted as they are, from prompts that suit their model."""

import json
import shutil
import subprocess

import pytest
from servers import ROOT, WINGBEAT, oracle, serve
from tokenizers import Tokenizer
from tokenizers.models import BPE
from wire import COMPLETIONS, call, complete, eventually, joined, metrics, text

ENGINE = "/v1/engines/wingbeat/completions"
SAMPLE = ROOT / "tests/oracle/sample.txt"
CLOSING = "\n    f.close()\n    return data\n"
READERS = f"def read(f):\n    data = f.read(){CLOSING}\n\ndef read_lines(f):\n    data = f.readl"
TOTAL = "def total(xs):\n\tt = 0\n\tfor x in xs:\n\t\t"


@pytest.mark.parametrize(
    ("before", "after", "fields", "expected"),
    [
        (TOTAL, "\n", {"stop": "\n"}, "t += x"),
        ("print(len(apples))\nprint(len(plu", "))", {}, "ms"),
        ("print(len(apples))\nprint(len(plu", ")", {}, "ms)"),
        (READERS, CLOSING, {}, "ines()"),
        (READERS.replace("\n", "\r\n"), CLOSING.replace("\n", "\r\n"), {}, "ines()"),
    ],
)
def test_a_suggestion_fits_its_file(server, before, after, fields, expected):
    body = {"prompt": before, "suffix": after, "max_tokens": 200, "temperature": 0, **fields}
    reply = call(server, COMPLETIONS, body).json()
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (expected, "stop")
    assert reply["usage"]["completion_tokens"] < 16
    assert joined(call(server, COMPLETIONS, body | {"stream": True}).events()) == [choice]


def test_a_loop_is_cut_and_its_generation_ends(in_process):
    before, fields = "import os\nimport sys\nimport ", {"suffix": "\n", "seed": 1}
    fields["temperature"] = 0.2
    looping = text(in_process, before, max_tokens=160, ignore_eos=True, **fields)
    earlier = metrics(in_process)
    cut = text(in_process, before, max_tokens=2000, **fields)
    lines = (before + cut).split("\n")
    assert looping.startswith(cut + f"\n{lines[-1]}" * 2) and lines[-1] != lines[-2]
    eventually(lambda: metrics(in_process)["wingbeat_requests_running"] == 0)
    now, name = metrics(in_process), "wingbeat_generated_tokens_total"
    assert now[name] - earlier[name] < 500 and now["wingbeat_proxy_choices_total unfit"]


def test_other_requests_may_loop(in_process):
    assert text(in_process, "x += 1\n" * 5, max_tokens=25) == "x += 1\n" * 5


def test_tabs_get_code_after_an_indent_as_spaces_do(in_process):
    def begins_with_code(source, line):
        lines = source.split("\n")
        indent = lines[line].removesuffix(lines[line].lstrip())
        before = "\n".join([*lines[max(0, line - 8) : line], indent])
        return text(in_process, before, suffix="\n", max_tokens=1)[:1].strip() != ""

    spaces = SAMPLE.read_text()
    indented = [at for at, line in enumerate(spaces.split("\n")) if line.startswith(" " * 8)][:20]
    for source in (spaces, spaces.replace("    ", "\t")):
        assert sum(begins_with_code(source, line) for line in indented) >= 18


def quality(server, *flags):
    command = [WINGBEAT, "bench", "quality", "--url", server.url, *flags]
    table = subprocess.check_output(command, text=True)
    return {row[:24].strip(): row[24:].split() for row in table.splitlines()[5:]}


def test_healing_wins_the_quality_benchmark(in_process):
    rows = quality(in_process, "--samples=20", "--contexts=32,100000", SAMPLE)
    assert list(rows) == ["as served", "without healing", "32 tokens"]
    served, plain = (int(rows[name][0]) for name in ("as served", "without healing"))
    _, _, won, lost, *_ = rows["without healing"]
    assert served > plain == served + int(won) - int(lost), rows


def test_the_quality_benchmark_tries_both_layouts_and_names_what_it_cannot_read(tiny, tmp_path):
    (tmp_path / "a.py").write_text("\ufeffif a:\r\n\tb = 'é'\r\n", newline="")
    (tmp_path / "a.bin").write_bytes(b"\xff\xfe")
    assert "begun lines in prefix" in quality(tiny, "--samples=3", tmp_path)
    command = [WINGBEAT, "bench", "quality", "--url", tiny.url, tmp_path / "absent.py"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "absent.py" in failed.stderr


def test_without_healing_begun_lines_stay_in_the_prefix_unless_asked(tiny, tiny_flags):
    fields = {"token_healing": False, "ignore_eos": True, "logprobs": 0}
    laid_out = "<|fim_prefix|>a = 1\nb = (<|fim_suffix|>c<|fim_middle|>"
    expected = complete(tiny, laid_out, **fields)["choices"][0]["logprobs"]["token_logprobs"]

    def answer(server, **more):
        return complete(server, "a = 1\nb = (", suffix="c", **fields, **more)["choices"][0][
            "logprobs"
        ]["token_logprobs"]

    assert answer(tiny) == expected != answer(tiny, begun_lines="Middle")
    with serve(*tiny_flags, "--begun-lines=middle") as flagged:
        assert answer(flagged, begun_lines="prefix") == expected != answer(flagged)


def test_a_request_can_lower_the_editor_context_but_not_raise_it(tiny):
    def length(**fields):
        reply = complete(tiny, SAMPLE.read_text() * 8, suffix="", max_tokens=0, **fields)
        return reply["usage"]["prompt_tokens"]

    assert length(editor_context=100) <= 100 < length() == length(editor_context=1 << 20)
    for field, value in [("editor_context", 3), ("begun_lines", "suffix")]:
        assert call(tiny, ENGINE, {"prompt": "a", field: value}).error(400)["param"] == field


def test_a_chat_models_penalty_is_not_for_cursors_and_plain_qwen_is_warned_of(tmp_path):
    folder = shutil.copytree(oracle("families") / "qwen3", tmp_path / "Qwen3-4B")
    config = json.loads((folder / "config.json").read_text())
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    letters = [*names, *(chr(0x100 + at) for at in range(config["vocab_size"] - 6)), "a", "b", "c"]
    Tokenizer(BPE({name: at for at, name in enumerate(letters)}, [])).save(
        str(folder / "tokenizer.json")
    )
    (folder / "generation_config.json").write_text('{"repetition_penalty": 50}')
    with serve("--model", folder, "--device=cpu", "--kv-cache-size=8MiB") as server:

        def answer(**fields):
            return text(server, "abc", max_tokens=40, ignore_eos=True, **fields)

        assert answer() == answer(repetition_penalty=50) != answer(repetition_penalty=1)
        unpenalised = answer(suffix="", repetition_penalty=1)
        assert answer(suffix="") == unpenalised != answer(suffix="", repetition_penalty=50)
        warning = call(server, "/v1/models/m").json()["fill_in_the_middle_warning"]
        assert warning.startswith("Qwen3-4B has") and "it is not named as one" in warning
        eventually(lambda: warning in server.log())
