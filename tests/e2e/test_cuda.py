"""The program on the emulated GPU."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import pytest
from servers import ROOT, WINGBEAT, serve

EMULATED = ROOT / "scripts/emulated-gpu"


def run(*command, **env):
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def driver():
    """The environment that has the emulated driver, once the program is built with kernels."""
    built = run(EMULATED, WINGBEAT, "--version")
    assert built.returncode == 0, built.stderr
    return {"LD_LIBRARY_PATH": run(EMULATED, "printenv", "LD_LIBRARY_PATH").stdout.strip()}


@pytest.fixture(scope="module")
def model():
    oracle = [ROOT / "scripts/oracle", "tiny-llama"]
    return "--model", subprocess.check_output(oracle, text=True).strip()


def complete(server, tokens):
    body = {"prompt": "def add(a, b):", "max_tokens": tokens, "ignore_eos": True}
    request = urllib.request.Request(
        server.url + "/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def test_auto_takes_the_gpu_and_a_fault_turns_health_red(driver, model):
    with serve(*model, env={**driver, "WINGBEAT_EMULATED_FAULT": "300"}) as server:
        assert "Emulated GPU (CUDA, sm_90" in server.log()
        assert complete(server, 3)["usage"]["completion_tokens"] == 3
        with pytest.raises(urllib.error.HTTPError) as failure:
            complete(server, 1000)
        assert "ILLEGAL_ADDRESS" in failure.value.read().decode()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(server.url + "/health", timeout=60)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("ARCH", "75", "need sm_80 or newer"), ("DRIVER", "12040", "update the driver")],
)
def test_a_gpu_that_cannot_be_used_is_explained(driver, variable, value, cause):
    env = {**driver, f"WINGBEAT_EMULATED_{variable}": value}
    automatic = run(WINGBEAT, "check", "gated", **env)
    assert automatic.returncode == 0
    assert cause in automatic.stderr
    assert automatic.stdout.startswith("Checking the CPU")
    demanded = run(WINGBEAT, "check", "--device", "cuda", **env)
    assert demanded.returncode == 1
    assert cause in demanded.stderr


def test_check_fails_on_a_faulty_gpu(driver):
    passed = run(WINGBEAT, "check", "gated", **driver)
    assert (passed.returncode, passed.stdout.splitlines()[-1]) == (0, "1 of 1 checks passed")
    failed = run(WINGBEAT, "check", "gated", **driver, WINGBEAT_EMULATED_FAULT="5")
    assert failed.returncode == 1
    assert "FAIL  gated MLP" in failed.stdout


def test_a_driver_that_refuses_graphs_only_costs_speed(driver):
    result = run(WINGBEAT, "check", "launched before", **driver, WINGBEAT_EMULATED_GRAPHS="0")
    assert result.returncode == 0
    assert result.stderr.count("without new CUDA graphs") == 1


def test_the_report_for_a_gpu_machine_can_be_rehearsed(driver, tmp_path):
    result = run(ROOT / "scripts/gpu-report", "--rehearse", tmp_path / "report.md", **driver)
    assert result.returncode == 0, result.stdout
    report = (tmp_path / "report.md").read_text()
    for part in ["Emulated GPU", "| int4 | decode 1 |", "six requests", "×", "| overlap=0 |"]:
        assert part in report
