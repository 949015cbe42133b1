"""The program on the emulated GPU."""

import os
import re
import subprocess

import pytest
from servers import MODEL, ROOT, WINGBEAT, serve
from tensors import bare_triton, release
from wire import COMPLETIONS, call, complete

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
    automatic = run(WINGBEAT, "check", "gated MLP", **env)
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


def test_check_names_each_check_first_and_goes_on_after_a_fatal_error(driver):
    passed = run(WINGBEAT, "check", "gated MLP", **driver)
    assert (passed.returncode, passed.stdout.splitlines()[-1]) == (0, "1 of 1 checks passed")
    # After an overlapped launch, this GPU fails all launches of that process. The last check makes
    # some without overlap first, and says so if those passed.
    flawed = {**driver, "WINGBEAT_EMULATED_FLAW": "fatal-overlap"}
    failed = run(WINGBEAT, "check", "gated MLP", "server's start", **flawed)
    assert failed.returncode == 1 and "2 of 2 checks failed" in failed.stderr
    lines = failed.stdout.splitlines()
    assert [line[:4] for line in lines] == ["Chec", "run ", "FAIL", "run ", "FAIL"]
    assert "ILLEGAL_ADDRESS" in lines[2] and "passed without them" in lines[4]


@pytest.mark.parametrize(
    ("flaw", "problem"),
    [
        ("no-release-fence", "no fence and atomic after it"),
        ("no-acquire-fence", "no atomic and fence before it"),
        ("cached-loads", "through L1"),
    ],
)
def test_the_emulator_fails_an_unordered_read_of_another_blocks_write(driver, flaw, problem):
    failed = run(WINGBEAT, "check", "every expert", **driver, WINGBEAT_EMULATED_FLAW=flaw)
    assert failed.returncode != 0 and problem in failed.stderr, failed.stderr


def test_kernels_are_loaded_from_the_folder_that_is_named(driver, tmp_path):
    env = {**driver, "WINGBEAT_CUDA_KERNELS": str(tmp_path)}
    command = [WINGBEAT, "check", "--device", "cuda", "gated MLP"]
    assert f"cannot load {tmp_path}/bf16.fatbin" in run(*command, **env).stderr
    # The emulator reads only a fatbin's magic number.
    for name in ["bf16.fatbin", "f16.fatbin"]:
        (tmp_path / name).write_bytes(0xBA55ED50.to_bytes(8, "little"))
    loaded = run(*command, **env)
    assert loaded.returncode == 0 and f"using the CUDA kernels in {tmp_path}" in loaded.stderr


def test_a_driver_that_refuses_graphs_only_costs_speed(driver):
    result = run(WINGBEAT, "check", "launched before", **driver, WINGBEAT_EMULATED_GRAPHS="0")
    assert result.returncode == 0
    assert result.stderr.count("without new CUDA graphs") == 1


def answer(server):
    """A prompt of several steps, and a draw that counts its own tokens."""
    fields = {"temperature": 0.8, "seed": 1, "frequency_penalty": 0.5, "logprobs": 2}
    prompt = list(range(100, 140))
    return complete(server, prompt, max_tokens=6, ignore_eos=True, **fields)["choices"]


@pytest.fixture(scope="module")
def one_gpus_answer(driver, tiny_model):
    with serve("--model", tiny_model, "--device", "cuda", env=driver) as server:
        return answer(server)


def test_triton_shares_the_layers_among_all_gpus(driver, tiny_model, one_gpus_answer):
    under = ["env", *map("=".join, driver.items())]
    settings = {"device": "cuda:all", "emulated_gpus": 2, "max_batch_tokens": 16}
    with (
        bare_triton(model=tiny_model, under=under, **settings) as server,
        serve("--triton", server.grpc, "--model", tiny_model) as proxy,
    ):
        assert answer(proxy) == one_gpus_answer
        assert re.search(r"as cuda:0 with .* as cuda:1 with .* by peer copy", server.log())
        assert re.search(r"cuda_memory_pool_byte_size\{1\} +\| 0 ", server.log())


def test_a_feature_that_fails_at_the_start_is_turned_off_as_the_error_says(
    driver, tiny_model, one_gpus_answer
):
    env = {**driver, "WINGBEAT_EMULATED_GPUS": "2", "WINGBEAT_EMULATED_FLAW": "peer-copies"}
    flags = ["--model", tiny_model, "--device", "cuda:1,0"]
    refused = run("timeout", "60", WINGBEAT, "serve", "--port", "0", *flags, **env)
    assert refused.returncode == 1
    [tuning] = re.findall(r"WINGBEAT_CUDA_TUNING=([\w=,]+)", refused.stderr)
    with serve(*flags, env={**env, "WINGBEAT_CUDA_TUNING": tuning}) as server:
        assert answer(server) == one_gpus_answer
        assert "through the host" in server.log()


def test_a_gpu_that_gives_nonsense_serves_nobody(driver, tiny_model):
    command = [WINGBEAT, "serve", "--model", tiny_model, "--port", "0"]
    refused = run("timeout", "60", *command, **driver, WINGBEAT_EMULATED_FLAW="sums")
    assert refused.returncode == 1
    assert "cuda:0 (Emulated GPU) failed the check at the start" in refused.stderr


def test_a_model_too_large_for_one_gpu_is_served_by_the_flag_in_its_refusal(driver):
    env = {**driver, "WINGBEAT_EMULATED_GPUS": "2", "WINGBEAT_EMULATED_MIB": "150,250"}
    flags = ["--model", MODEL, "--max-batch-tokens", "16"]
    refused = run("timeout", "600", WINGBEAT, "serve", "--port", "0", *flags, **env)
    [device] = re.findall(r"--device (cuda:[\d,]*\d)", refused.stderr)
    with serve(*flags, "--device", device, env=env) as server:
        layers = re.findall(r"as cuda:(\d) with (\d+) layers", server.log())
        # Beside its 54 MiB of embeddings, the second GPU has twice the room of the first.
        assert layers == [("0", "10"), ("1", "20")]


def test_the_checks_at_real_sizes_pass_4_gib_and_see_a_last_bit(driver):
    command = [WINGBEAT, "check", "--rehearse"]
    passed = run(*command, "real sizes", **driver, WINGBEAT_EMULATED_MIB="20000")
    assert passed.returncode == 0 and "5 of 5 checks passed" in passed.stdout, passed.stdout
    assert "16 passes of up to 3 sequences, with pages up to 9.0 GiB" in passed.stdout
    for flaw, problem in [
        ("overlap", "overlap=1,graph_rows=0"),
        ("graphs", "graph_rows=128"),
        ("sums", "differ from the CPU's"),
    ]:
        failed = run(*command, "real sizes: dense", **driver, WINGBEAT_EMULATED_FLAW=flaw)
        assert failed.returncode == 1 and problem in failed.stdout, failed.stdout


def test_a_toolkits_stub_is_passed_over_or_named(driver, tmp_path):
    # A stub has every function, and each returns 34, CUDA_ERROR_STUB_LIBRARY.
    emulator = driver["LD_LIBRARY_PATH"].split(":")[0]
    names = re.findall(r" T (cu[A-Z]\w+)", run("nm", "-D", f"{emulator}/libcuda.so.1").stdout)
    (tmp_path / "stub.c").write_text("".join(f"int {name}() {{ return 34; }}" for name in names))
    build = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so"]
    assert run(*build, tmp_path / "stub.c").returncode == 0
    command = [WINGBEAT, "check", "--device", "cuda", "gated MLP"]
    path = {"LD_LIBRARY_PATH": f"{tmp_path}:{emulator}"}
    assert run(*command, **path).stdout.startswith("Checking Emulated GPU")
    # Container builds often give the stub the driver's own name too.
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so")
    assert "stubs folder out of LD_LIBRARY_PATH" in run(*command, **path).stderr
