"""scripts/gpu-report, rehearsed on the emulated GPU."""

import os
import subprocess
from pathlib import Path

import pytest
from servers import ROOT


@pytest.fixture(scope="module")
def report(tmp_path_factory, tiny_model):
    """Runs stages, and returns the exit status and the report's files."""
    # The oracle's Python has PyTorch, and its data lies beside it.
    python = Path(tiny_model).parents[1] / "oracle/bin/python"
    models = tmp_path_factory.mktemp("models")
    scripts = [ROOT / "scripts/gpu-report"]

    def run(*stages, **env):
        out = tmp_path_factory.mktemp("report")
        command = [scripts[-1], "--rehearse", "--out", out, "--models", models, *stages]
        env = {**os.environ, "PYTHON": str(python), **env}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (out / "summary.md").exists(), result.stderr
        # The first run has built the kit.
        scripts.append(ROOT / "target/gpu-kit/scripts/gpu-report")
        return result.returncode, {file.name: file.read_text() for file in out.iterdir()}

    return run


def test_every_stage_passes_on_a_sound_gpu(report):
    status, files = report()
    assert status == 0, files
    for stage in ["check", "serve", "speed", "sweep"]:
        assert f"**{stage} passed" in files["summary.md"]
    assert files["summary.md"].count("equals itself among 64") == 2
    for work in ["one request", "64 requests", "8,192 tokens", "keystroke", "burst"]:
        assert work in files["summary.md"]
    for row in ["leave_room=0", "specialised_loops=0", "attention_piece=4", "cuda:0,0"]:
        assert f"| {row} |" in files["sweep.md"]


@pytest.mark.parametrize(
    ("flaw", "problem"),
    [("serving-sums", "err by more than transformers' bf16"), ("serving-batches", "among 64")],
)
def test_a_flaw_that_the_start_misses_fails_the_serve_stage(report, flaw, problem):
    status, files = report("serve", "sweep", WINGBEAT_EMULATED_FLAW=flaw)
    verdict = files["summary.md"].splitlines()[-1]
    assert status == 1 and "**serve FAILED" in verdict and problem in verdict, files
    assert "sweep.md" not in files


def test_a_check_that_fails_is_run_under_the_sanitizer(report, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "========= ERROR SUMMARY: $*"\n')
    sanitizer.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    status, files = report(PATH=path, WINGBEAT_EMULATED_FLAW="fatal-overlap")
    assert status == 1 and sorted(files) == ["check.md", "summary.md"]
    *_, retried, memcheck, racecheck, verdict = files["summary.md"].splitlines()
    assert '"gated MLP (f16)" passes without overlapping kernels' in retried
    assert "--tool memcheck" in memcheck and "--tool racecheck" in racecheck
    assert memcheck.endswith("check --device cuda gated MLP (f16)") and "check FAILED" in verdict
