"""The program on the emulated GPU."""

import os
import subprocess

import pytest
from servers import ROOT, WINGBEAT, serve
from tensors import bare_triton, release
from wire import COMPLETIONS, call

EMULATED = ROOT / "scripts/emulated-gpu"


def run(*command, **env):
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def driver():
    """The environment that has the emulated driver, once the program is built with kernels."""
    built = run(EMULATED, WINGBEAT, "--version")
    assert built.returncode == 0, built.stderr
    return {"LD_LIBRARY_PATH": run(EMULATED, "printenv", "LD_LIBRARY_PATH").stdout.strip()}


def check_fault(proxy):
    def ask(count):
        return call(proxy, COMPLETIONS, {"prompt": "def", "max_tokens": count, "ignore_eos": True})

    assert ask(3).json()["usage"]["completion_tokens"] == 3
    assert "ILLEGAL_ADDRESS" in ask(1000).error(503)["message"]
    call(proxy, "/health").error(503)


def test_auto_takes_the_gpu_and_a_fault_turns_health_red(driver, tiny_model):
    with serve("--model", tiny_model, env={**driver, "WINGBEAT_EMULATED_FAULT": "300"}) as server:
        assert "Emulated GPU (CUDA, sm_90" in server.log()
        check_fault(server)


@pytest.mark.parametrize("exits", [0, 1])
def test_a_fault_under_triton_fails_the_containers_check_or_ends_it(driver, tiny_model, exits):
    under = ["env", *map("=".join, driver.items())]
    settings = {"device": "cuda", "emulated_fault": 300, "exit_on_fault": exits}
    with (
        bare_triton(model=tiny_model, under=under, **settings) as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
    ):
        check = [f"{release().name}/bin/wingbeat-launch", "health", server.http]
        assert run(*check).returncode == 0
        check_fault(proxy)
        if exits:
            assert server.process.wait(60) == 0
        failed = run(*check)
        assert failed.returncode == 1
        assert exits or "ILLEGAL_ADDRESS" in failed.stderr


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("ARCH", "70", "need sm_75 or newer"), ("DRIVER", "12040", "update the driver")],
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


def test_turing_computes_in_f16_and_leaves_bf16_to_the_cpu(driver, tiny_model):
    env = {**driver, "WINGBEAT_EMULATED_ARCH": "75"}
    with serve("--model", tiny_model, env=env) as server:
        assert "Emulated GPU (CUDA, sm_75, f16)" in server.log()
        answer = call(server, COMPLETIONS, {"prompt": "def", "max_tokens": 3, "ignore_eos": True})
        assert answer.json()["usage"]["completion_tokens"] == 3
    with serve("--model", tiny_model, "--dtype", "bf16", env=env) as server:
        assert "Emulated GPU" not in server.log()
    demanded = run(
        WINGBEAT, "serve", "--model", tiny_model, "--dtype", "bf16", "--device", "cuda", **env
    )
    assert demanded.returncode == 1
    assert "computes in f16 alone" in demanded.stderr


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
