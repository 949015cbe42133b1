"""The release archive, the compose files, and replicas behind the shipped HAProxy config."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    MODEL,
    ROOT,
    TOOLS,
    WINGBEAT,
    free_ports,
    frozen,
    install,
    running,
    serve,
    wait_until_ready,
)
from tensors import TRITON_BIN, bare_triton, events, generate, metric, request
from wire import COMPLETIONS, ENDLESS, begin, call, complete, eventually

# Ubuntu 22.04's, in NVIDIA's 24.10 image.
IMAGE_GLIBC = (2, 35)


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """What the Dockerfile's build stage leaves in /opt/wingbeat."""
    folder = tmp_path_factory.mktemp("release")
    # Changing compilers would rebuild the program under the other tests.
    flags = [] if "NVCC" in os.environ else ["--cpu"]
    archive = output(ROOT / "scripts/package", *flags, tmp_path_factory.mktemp("dist")).strip()
    output("tar", "-xf", archive, "--strip-components=1", "-C", folder)
    return folder


def compose(file, tmp_path, *more, **settings):
    """The services of docker/FILE, with `settings` as the user's .env."""
    install("install_compose")
    env_file = tmp_path / ".env"
    env_file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command = [TOOLS / "compose/bin/docker-compose", "--env-file", env_file]
    command += [
        *(f"--file={ROOT}/docker/{name}" for name in (file, *more)),
        "config",
        "--format=json",
    ]
    return json.loads(output(*command, env={}))["services"]


def test_the_archive_has_the_upgrade_steps_that_its_manual_links_to(unpacked):
    assert "(../CHANGELOG.md)" in (unpacked / "docs/triton.md").read_text()
    assert "Upgrading" in (unpacked / "CHANGELOG.md").read_text()


def test_the_library_needs_only_what_the_image_has(unpacked):
    for file in ["bin/wingbeat", "backends/fastertransformer/libtriton_fastertransformer.so"]:
        headers = output("readelf", "--dynamic", "--version-info", unpacked / file)
        needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", headers))
        assert "libc" in needed
        assert {name for name in needed if not name.startswith("ld-")} <= {
            "libc",
            "libm",
            "libgcc_s",
        }
        versions = re.findall(r"GLIBC_(\d+)\.(\d+)", headers)
        assert max((int(major), int(minor)) for major, minor in versions) <= IMAGE_GLIBC
    symbols = output("readelf", "--dyn-syms", "--wide", unpacked / file).split()
    assert "TRITONBACKEND_ModelInstanceReady" in symbols


@pytest.mark.parametrize("file", ["compose.yaml", "compose.cpu.yaml", "compose.replicas.yaml"])
def test_ports_bind_to_loopback_unless_the_user_says_otherwise(file, tmp_path):
    def hosts(**settings):
        services = compose(file, tmp_path, **settings).items()
        return {
            (name, p["host_ip"]) for name, service in services for p in service.get("ports", [])
        }

    assert {host for _, host in hosts()} == {"127.0.0.1"}
    assert hosts(API_BIND="0.0.0.0") - hosts() == {("proxy", "0.0.0.0")}


def test_tritons_http_port_is_published_only_on_request(tmp_path):
    def ports(*more):
        triton = compose("compose.yaml", tmp_path, *more)["triton"]
        return {(port["host_ip"], port["target"]) for port in triton["ports"]}

    assert ports("compose.http.yaml") ^ ports() == {("127.0.0.1", 8000)}
    assert ("127.0.0.1", 8000) not in ports()


@pytest.mark.parametrize(
    ("bind", "status"), [("", 200), ("127.0.0.1", 200), ("[::1]", 200), ("0.0.0.0", 401)]
)
def test_composes_proxy_needs_a_key_unless_it_is_published_on_loopback(
    unpacked, tiny_model, tmp_path, bind, status
):
    settings = {"TRITON_HOST": "127.0.0.1", "TRITON_PORT": free_ports(1)[0], "API_BIND": bind}
    proxy = compose("compose.cpu.yaml", tmp_path, WINGBEAT_MODEL=tiny_model, **settings)["proxy"]
    assert "/root/.local/state/wingbeat" in [volume["target"] for volume in proxy["volumes"]]
    [port] = free_ports(1)
    command = [word.replace("--port=5000", f"--port={port}") for word in proxy["command"]]
    env = {key: value for key, value in proxy["environment"].items() if value is not None}
    env |= {"PATH": f"{unpacked}/bin:/usr/bin:/bin", "XDG_STATE_HOME": str(tmp_path)}
    with running(command, port, env, "/") as server:
        assert call(server, "/api/version").status == status


def test_fauxpilots_env_file_is_understood(tmp_path):
    settings = {"MODEL": "codegen-2B-multi", "NUM_GPUS": 2, "GPUS": "2,3", "TRITON_HOST": "triton"}
    settings |= {"API_EXTERNAL_PORT": 5123, "TRITON_PORT": 8123}
    settings |= {"MODEL_DIR": "/models/codegen-2B-multi-2gpu", "HF_CACHE_DIR": "/models/cache"}
    services = compose("compose.yaml", tmp_path, **settings)
    assert services["triton"]["environment"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert services["triton"]["environment"]["WINGBEAT_DEVICE"] == "cuda:all"
    assert "--grpc-port=8123" in services["triton"]["command"]
    assert services["proxy"]["environment"]["WINGBEAT_TRITON"] == "triton:8123"
    assert [port["published"] for port in services["proxy"]["ports"]] == ["5123"]
    for service in services.values():
        mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
        assert mounts[service["environment"]["WINGBEAT_REPOSITORY"]] == settings["MODEL_DIR"]
        assert mounts["/root/.cache/huggingface"] == settings["HF_CACHE_DIR"]


def test_every_setting_reaches_a_container(tmp_path):
    flags = set(re.findall(r"env: (WINGBEAT_\w+)", output(WINGBEAT, "serve", "--help")))
    services = compose("compose.cpu.yaml", tmp_path, **dict.fromkeys(flags, "x")).values()
    passed = {name for service in services for name in service["environment"]}
    assert flags - passed == {"WINGBEAT_HOST", "WINGBEAT_PORT"}


def test_the_way_to_the_hub_reaches_both_containers(tmp_path):
    settings = dict.fromkeys(["HF_ENDPOINT", "HF_HUB_OFFLINE", "HTTPS_PROXY", "no_proxy"], "x")
    for service in compose("compose.yaml", tmp_path, **settings).values():
        assert settings.items() <= service["environment"].items()


def test_the_tuning_that_a_failed_start_asks_for_reaches_triton(tmp_path):
    for file, name in [("compose.yaml", "triton"), ("compose.replicas.yaml", "triton-1")]:
        services = compose(file, tmp_path, WINGBEAT_CUDA_TUNING="overlap=0")
        assert services[name]["environment"]["WINGBEAT_CUDA_TUNING"] == "overlap=0"


def test_a_container_that_loses_its_gpu_is_restarted(tmp_path):
    replicas = compose("compose.replicas.yaml", tmp_path)
    for service in [compose("compose.yaml", tmp_path)["triton"], replicas["triton-1"]]:
        assert service["environment"]["WINGBEAT_EXIT_ON_FAULT"] == "1"
        assert service["restart"] == "unless-stopped"


def test_each_replica_has_its_own_gpu_and_its_line_in_the_balancer(tmp_path):
    services = compose("compose.replicas.yaml", tmp_path)
    listed = re.findall(
        r"^ +server \S+ (\S+):8001", (ROOT / "docker/haproxy.cfg").read_text(), re.M
    )
    assert set(services) == {*listed, "balancer", "proxy"}
    assert [services[name]["environment"]["CUDA_VISIBLE_DEVICES"] for name in listed] == ["0", "1"]
    assert services["proxy"]["environment"]["WINGBEAT_TRITON"] == "balancer:8001"


def test_the_compose_files_commands_serve_from_the_archive(unpacked, tiny_model, tmp_path):
    """Only the addresses differ from a container's: free ports, on loopback."""
    install("install_triton")
    api, grpc, http, metrics = free_ports(4)
    settings = {"TRITON_HOST": "127.0.0.1", "TRITON_PORT": grpc, "WINGBEAT_KV_CACHE_SIZE": "16MiB"}
    services = compose("compose.cpu.yaml", tmp_path, WINGBEAT_MODEL=tiny_model, **settings)

    path = {"PATH": f"{unpacked}/bin:{TRITON_BIN}:/usr/bin:/bin"}

    def start(name, port, options, ready):
        service = services[name]
        command = [word for word in service["command"] if not re.match("--(host|port)=", word)]
        env = {key: value for key, value in service["environment"].items() if value is not None}
        return running(["env", "-C", tmp_path, *command, *options], port, env | path, ready)

    options = [f"--{name}-address=127.0.0.1" for name in ("grpc", "http", "metrics")]
    options += [f"--http-port={http}", f"--metrics-port={metrics}"]
    with (
        start("triton", http, options, "/v2/health/ready"),
        start("proxy", api, [f"--port={api}"], "/health") as proxy,
    ):
        usage = complete(proxy, "def main(", max_tokens=5, ignore_eos=True)["usage"]
        assert usage["completion_tokens"] == 5
        for name, port in [("triton", http), ("proxy", api)]:
            _, *command, address = services[name]["healthcheck"]["test"]
            # A check that went through this proxy would fail.
            env = path | {"http_proxy": f"http://127.0.0.1:{free_ports(1)[0]}"}
            output(*command, re.sub(r":\d+", f":{port}", address), env=env)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def balancer(replicas, tmp_path):
    """HAProxy with the shipped config, in which only the addresses are changed."""
    install("debian_packages haproxy")
    [port] = free_ports(1)
    changes = {"bind :8001": f"bind 127.0.0.1:{port}"}
    for index, replica in enumerate(replicas):
        http_port = replica.http.rpartition(":")[2]
        changes[f"triton-{index}:8001 proto h2 port 8000"] = (
            f"{replica.grpc} proto h2 port {http_port}"
        )
    config = (ROOT / "docker/haproxy.cfg").read_text()
    for old, new in changes.items():
        assert old in config
        config = config.replace(old, new)
    (tmp_path / "haproxy.cfg").write_text(config)
    program = shutil.which("haproxy") or "/usr/sbin/haproxy"
    command = [program, "-db", "-f", tmp_path / "haproxy.cfg"]
    with (
        open(tmp_path / "haproxy.log", "w") as log,
        subprocess.Popen(command, stdout=log) as process,
    ):
        try:
            eventually(lambda: is_listening(port))
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def test_replicas_keep_each_files_cache_and_outlive_the_loss_of_one(tiny_model, tmp_path):
    files = [[10 + file, *range(100, 400)] for file in range(16)]

    def keystroke(file, typed):
        answer = complete(proxy, file + [50] * typed, max_tokens=12, ignore_eos=True)
        return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    ports = free_ports(3)
    with (
        bare_triton(model=tiny_model, ports=ports) as first,
        bare_triton(model=tiny_model) as second,
        balancer([first, second], tmp_path) as address,
        serve("--triton", address, "--model", tiny_model) as proxy,
    ):
        texts, cached = zip(*(keystroke(file, 0) for file in files), strict=True)
        assert set(cached) == {0}
        for file in files:
            assert all(keystroke(file, typed)[1] >= 256 for typed in range(1, 6))

        def served():
            return [metric(each, "wingbeat_requests_finished_total") for each in (first, second)]

        eventually(lambda: sum(served()) == 6 * len(files))
        assert min(served()) > 0
        kept = served()[1] / 6

        # An editor asks for three choices. A call counts as load until just after its answer.
        for file in files[:4]:
            time.sleep(1)
            usage = complete(proxy, file, n=3, max_tokens=100, ignore_eos=True)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 256
        eventually(lambda: sum(served()) == 6 * len(files) + 12)

        # Calls that all begin alike must not all wait for one replica.
        before = served()
        complete(proxy, list(range(200, 300)), n=32, max_tokens=300, ignore_eos=True, temperature=1)
        eventually(lambda: sum(served()) == sum(before) + 32)
        assert all(now > then for now, then in zip(served(), before, strict=True))

        first.process.kill()
        first.process.wait()
        again, cached = zip(*(keystroke(file, 0) for file in files), strict=True)
        assert again == texts
        assert sum(tokens > 0 for tokens in cached) == kept

        second.process.kill()
        eventually(lambda: b"no replica is ready" in call(proxy, "/health").body)
        # Both are now marked down, so only a health check that passes can bring one back.
        eventually(lambda: (tmp_path / "haproxy.log").read_text().count("no server available"))
        with bare_triton(model=tiny_model, ports=ports):
            wait_until_ready(proxy)
            assert keystroke(files[0], 0)[0] == texts[0]


def test_a_rolling_restart_loses_no_request(tiny_model, tmp_path):
    """The first replica gets SIGTERM with no warning, and the second is drained before."""

    def answer(file):
        return complete(proxy, [10 + file] * 70, max_tokens=8, ignore_eos=True)["choices"]

    def keep_asking():
        while not done.is_set():
            assert [answer(file) for file in range(8)] == answers
            assert call(proxy, "/health").status == 200

    def start(index):
        settings = {"model": tiny_model, "threads": 1, "drain_file": tmp_path / f"drain-{index}"}
        return stack.enter_context(bare_triton(ports=ports[index], **settings))

    def passes(check, replica):
        return subprocess.run([WINGBEAT, "launch", check, replica.http]).returncode == 0

    def logged(line):
        eventually(lambda: line in (tmp_path / "haproxy.log").read_text())

    every_port, done = free_ports(6), threading.Event()
    ports = [every_port[:3], every_port[3:]]
    with contextlib.ExitStack() as stack:
        first, second = start(0), start(1)
        address = stack.enter_context(balancer([first, second], tmp_path))
        proxy = stack.enter_context(serve("--triton", address, "--model", tiny_model))
        answers = [answer(file) for file in range(8)]
        pool = stack.enter_context(ThreadPoolExecutor(4))
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            first.process.terminate()
            assert first.process.wait(60) == 0
            logged("triton-0 is DOWN")
            start(0)
            logged("triton-0 is UP")

            (tmp_path / "drain-1").touch()
            assert passes("health", second) and not passes("ready", second)
            logged("triton-1 is DOWN")
            assert generate(second, request([[5]], 1))
            second.process.terminate()
            assert second.process.wait(60) == 0
            assert passes("ready", start(1))
            logged("triton-1 is UP")
        finally:
            done.set()
        for client in clients:
            client.result()


@pytest.fixture
def slow_replicas(tmp_path):
    """Two replicas and their proxy, on a model whose long streams outlast any test."""
    with (
        bare_triton(model=MODEL, threads=1, no_speculation=True) as first,
        bare_triton(model=MODEL, threads=1, no_speculation=True) as second,
        balancer([first, second], tmp_path) as address,
        serve("--triton", address, "--model", MODEL) as proxy,
    ):
        yield first, second, proxy


@contextlib.contextmanager
def stream_on_both(first, second, proxy):
    """So many choices that the balancer passes some on."""

    def taken(replica):
        return sum(metric(replica, f"wingbeat_requests_{state}") for state in ("running", "queued"))

    with begin(proxy, COMPLETIONS, ENDLESS | {"max_tokens": 2000, "n": 32}) as response:
        eventually(lambda: taken(first) + taken(second) == 32)
        assert 0 < taken(first) < 32
        yield response


def await_cancellation(*replicas):
    """Of all 32 choices, and sooner than the proxy would reset their calls."""
    name = "wingbeat_requests_finished_total"
    eventually(lambda: sum(metric(each, name, reason="cancelled") for each in replicas) == 32, 15)


def test_a_cancellation_follows_a_request_that_was_passed_on(slow_replicas):
    first, second, proxy = slow_replicas
    with stream_on_both(first, second, proxy):
        pass
    await_cancellation(first, second)


def test_a_replica_that_hangs_ends_its_requests_and_gets_their_cancellations(
    slow_replicas, tmp_path
):
    first, second, proxy = slow_replicas
    with stream_on_both(first, second, proxy) as response, frozen(first.process):
        *_, last = events(response)
        assert "does not answer" in last["error"]["message"]
        eventually(lambda: "triton-0 is DOWN" in (tmp_path / "haproxy.log").read_text())
    await_cancellation(first, second)


def test_a_replica_that_hangs_is_left_out(tiny_model, tmp_path):
    with (
        bare_triton(model=tiny_model) as first,
        bare_triton(model=tiny_model) as second,
        balancer([first, second], tmp_path) as address,
        serve("--triton", address, "--model", tiny_model) as proxy,
        frozen(first.process),
    ):
        eventually(lambda: "triton-0 is DOWN" in (tmp_path / "haproxy.log").read_text())
        assert all(complete(proxy, [token] * 5, max_tokens=1) for token in range(10, 30))
