"""`wingbeat complete`, and the command line itself."""

import os
import subprocess

import pytest
from servers import MODEL, WINGBEAT

SOURCE = "import math\n\n\ndef square_area(side):\n    return side * side\n\n\ndef circle_area(r):"


def run(*arguments, stdin=b"", env=None, under=()):
    command = [*under, WINGBEAT, "complete", "--model", MODEL, "--device", "cpu", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=600, env=env)


def test_a_bom_and_crlf_change_only_the_line_ends(tmp_path):
    lf, crlf = tmp_path / "lf.py", tmp_path / "crlf.py"
    lf.write_bytes(SOURCE.encode())
    crlf.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    done = run(lf)
    assert done.stdout.startswith(b"\n    return ") and done.returncode == 0
    assert done.stdout.count(b"\n") == 1
    assert run(f"{crlf}:8").stdout == done.stdout.replace(b"\n", b"\r\n")


def test_a_column_may_fall_inside_a_word():
    assert run("--max-tokens=2", "--", "-:5:9", stdin=SOURCE.encode()).stdout == b"rn side"


def test_an_empty_variable_counts_as_unset():
    empty = {f"WINGBEAT_{name}": "" for name in ("QUANTIZE", "THREADS", "TRITON", "TOKENIZER")}
    done = run("--max-tokens=2", "--", "-:5:9", stdin=SOURCE.encode(), env=os.environ | empty)
    assert done.stdout == b"rn side", done.stderr


def test_under_a_memory_limit_only_a_default_cache_shrinks():
    limited = {"stdin": SOURCE.encode(), "under": ["prlimit", f"--data={1 << 30}"]}
    done = run("--max-tokens=2", "--threads=2", "--", "-:5:9", **limited)
    assert done.stdout == b"rn side" and b"--kv-cache-size" in done.stderr, done.stderr
    done = run("--kv-cache-size=1GiB", "--threads=2", "--", "-:5:9", **limited)
    assert done.returncode == 1 and b"lower --kv-cache-size" in done.stderr, done.stderr


@pytest.mark.parametrize("words", ["serve a/b", "serve -m a/b", "--model a/b"])
def test_a_model_named_as_for_other_servers_gets_a_tip(words):
    done = subprocess.run([WINGBEAT, *words.split()], capture_output=True, text=True, timeout=600)
    assert done.returncode == 2 and "tip: name a model as in" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("place", "cause"),
    [("none.py:1", "cannot read"), ("a.py:9", "no line 9"), ("utf16.py", "not UTF-8")],
)
def test_a_bad_place_is_named(tmp_path, place, cause):
    (tmp_path / "a.py").write_text(SOURCE)
    (tmp_path / "utf16.py").write_text(SOURCE, "utf-16")
    done = run(tmp_path / place)
    assert done.returncode == 1 and cause in done.stderr.decode()
