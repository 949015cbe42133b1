"""Real replicas come and go behind two real HAProxies, which find them through CoreDNS.

The HAProxy config, the commands, the probes and the preStop hook are those of the manifests. This
file does the kubelet's part, and gives each pod a new loopback address.
"""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from manifests import BIN, container, daemon, find, variables
from servers import free_ports, oracle, serve
from tensors import STREAMING, TRITON_BIN, release
from wire import COMPLETIONS, call, complete, eventually, joined

FILES = [[10 + file, *range(100, 300)] for file in range(24)]
SETTINGS = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 1}


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.model = folder, stack, oracle("tiny-llama")
        self.grpc, self.http, self.metrics, self.dns = free_ports(4)
        self.addresses = (f"127.0.1.{last}" for last in itertools.count(1))
        self.triton, self.pods, self.balancer_logs = container("StatefulSet", "triton"), {}, []
        self.balancers = []
        self.publish()
        corefile = folder / "Corefile"
        corefile.write_text(
            f"cluster.local:{self.dns} {{\n bind 127.0.0.1\n"
            f" hosts {folder}/hosts {{\n reload 200ms\n }}\n}}\n"
        )
        self.run(BIN / "coredns", "-conf", corefile, port=self.dns, log=folder / "dns.log")

    def run(self, *command, **options):
        return self.stack.enter_context(daemon(*command, **options))

    def publish(self):
        lines = (
            f"{host} triton-{index}.triton.wingbeat.svc.cluster.local\n"
            for index, (host, *_) in self.pods.items()
        )
        (self.folder / "next").write_text("".join(lines))
        (self.folder / "next").replace(self.folder / "hosts")

    def start_proxy(self):
        """Each proxy gets a balancer of its own."""
        front, health = free_ports(2)
        config = find("cpu", "ConfigMap", "balancer")["data"]["haproxy.cfg"]
        for old, new in [
            ("parse-resolv-conf", f"nameserver local 127.0.0.1:{self.dns}"),
            ("bind :8001", f"bind 127.0.0.1:{front}"),
            ("bind :8404", f"bind 127.0.0.1:{health}"),
            (".local:8001", f".local:{self.grpc}"),
            (" port 8000", f" port {self.http}"),
            ("maxconn 16384", "maxconn 256"),
        ]:
            assert old in config
            config = config.replace(old, new)
        path, log = (self.folder / f"haproxy-{front}.{kind}" for kind in ("cfg", "log"))
        path.write_text(config)
        self.balancers.append((path, front, self.start_balancer(path, front, log)))
        self.balancer_logs.append(log)
        flags = ["--triton", f"127.0.0.1:{front}", "--model", self.model]
        ready = container("Deployment", "proxy")["readinessProbe"]["httpGet"]["path"]
        proxy = self.stack.enter_context(serve(*flags, ready=ready))
        for probe in ["readinessProbe", "livenessProbe"]:
            path = container("Deployment", "balancer")[probe]["httpGet"]["path"]
            urllib.request.urlopen(f"http://127.0.0.1:{health}{path}").close()
        return proxy

    def start_balancer(self, config, port, log):
        program = shutil.which("haproxy") or "/usr/sbin/haproxy"
        env = {"POD_NAMESPACE": "wingbeat"}
        return self.run(program, "-db", "-f", config, port=port, log=log, env=env)

    def replace_balancer(self, index):
        """The old and the new one share a port for a moment, as two pods share a Service."""
        config, port, old = self.balancers[index]
        log = self.balancer_logs[index] = self.folder / f"haproxy-{port}-new.log"
        self.start_balancer(config, port, log)
        eventually(lambda: all(self.gets_calls(replica)[index] for replica in self.pods))
        # This is the stop signal of HAProxy's image.
        old.send_signal(signal.SIGUSR1)
        assert old.wait(60) == 0

    def execute(self, index, action):
        """Runs a probe's or a hook's command as if inside that pod."""
        host, env, _ = self.pods[index]
        words = action["exec"]["command"]
        command = [word.replace("127.0.0.1:8000", f"{host}:{self.http}") for word in words]
        return subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL)

    def passes(self, index, probe):
        return self.execute(index, self.triton[probe]).wait() == 0

    def gets_calls(self, index):
        """For each balancer, whether it has that replica in use."""

        def is_up(log):
            lines = [line for line in log.read_text().splitlines() if f"/triton-{index} " in line]
            changes = [line for line in lines if " is UP" in line or " DOWN" in line]
            return bool(changes) and " is UP" in changes[-1]

        return [is_up(log) for log in self.balancer_logs]

    def start(self, index):
        host = next(self.addresses)
        env = variables(self.triton) | {
            "PATH": f"{release().name}/bin:{TRITON_BIN}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "WINGBEAT_MODEL": str(self.model),
            "WINGBEAT_THREADS": "1",
            "WINGBEAT_KV_CACHE_SIZE": "64MiB",
            # A container that restarts finds the file that its preStop hook made.
            "WINGBEAT_DRAIN_FILE": f"{self.folder}/draining-{index}",
        }
        options = []
        for name in ["grpc", "http", "metrics"]:
            options += [f"--{name}-address={host}", f"--{name}-port={getattr(self, name)}"]
        log = self.folder / f"triton-{index}.log"
        process = self.run(
            *self.triton["command"], *options, port=self.metrics, host=host, log=log, env=env
        )
        self.pods[index] = (host, env, process)
        self.publish()
        assert self.passes(index, "readinessProbe") and self.passes(index, "livenessProbe")
        eventually(lambda: all(self.gets_calls(index)))

    def stop(self, index, with_hook):
        process = self.pods[index][2]
        if with_hook:
            hook = self.execute(index, self.triton["lifecycle"]["preStop"])
            eventually(lambda: not self.passes(index, "readinessProbe"))
            assert self.passes(index, "livenessProbe") and hook.wait() == 0
            assert not any(self.gets_calls(index))
        process.terminate()
        assert process.wait(60) == 0
        del self.pods[index]
        self.publish()
        eventually(lambda: not any(self.gets_calls(index)))

    def served(self):
        def count(host):
            url = f"http://{host}:{self.http}/v2/models/{STREAMING}/stats"
            with urllib.request.urlopen(url) as reply:
                return json.load(reply)["model_stats"][0]["inference_count"]

        return {index: count(host) for index, (host, *_) in self.pods.items()}

    def placement(self, proxy):
        """The replica that each file goes to, and whether its prefix was cached there."""
        found = []
        for file in FILES:
            before = self.served()
            usage = complete(proxy, file, max_tokens=1)["usage"]
            [index] = (index for index, now in self.served().items() if now > before[index])
            found.append((index, usage["prompt_tokens_details"]["cached_tokens"] > 0))
        return found


def answer(proxy, file, streamed):
    reply = call(proxy, COMPLETIONS, SETTINGS | {"prompt": file, "stream": streamed})
    [choice] = joined(reply.events()) if streamed else reply.json()["choices"]
    return choice["text"]


@contextlib.contextmanager
def under_load(proxies, texts, counts):
    """Four clients send requests without pause. Any failure or other text fails the test."""
    stop = threading.Event()

    def client(number):
        proxy = proxies[number % 2]
        for count in itertools.count():
            if stop.is_set():
                return count
            file = (count * 7 + number) % len(FILES)
            assert answer(proxy, FILES[file], streamed=number < 2) == texts[file]
            assert count % 10 or call(proxy, "/health/ready").status == 200

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        try:
            time.sleep(0.3)
            yield
            time.sleep(0.3)
        finally:
            stop.set()
        counts.append(sum(each.result() for each in clients))
    assert counts[-1] > 0


@pytest.mark.parametrize("with_hook", [True, False], ids=["drained first", "plain SIGTERM"])
def test_replicas_are_added_restarted_and_removed_with_no_failed_request(tmp_path, with_hook):
    def placement():
        """Both balancers must agree."""
        first, second = (fleet.placement(proxy) for proxy in proxies)
        assert second == [(index, True) for index, _ in first]
        return first

    with contextlib.ExitStack() as stack:
        fleet, counts = Fleet(tmp_path, stack), []
        fleet.start(0)
        fleet.start(1)
        proxies = [fleet.start_proxy() for _ in range(2)]
        eventually(lambda: all(fleet.gets_calls(0) + fleet.gets_calls(1)))
        texts = [answer(proxies[0], file, streamed=False) for file in FILES]
        assert len(set(texts)) > len(FILES) / 2
        of_two = [index for index, _ in placement()]
        assert set(of_two) == {0, 1}

        with under_load(proxies, texts, counts):
            fleet.start(2)
        placed = placement()
        of_three = [index for index, _ in placed]
        assert set(of_three) == {0, 1, 2}
        # A file either keeps its replica and its cache, or moves to the new replica.
        assert all(
            now[0] == 2 or now == (was, True) for was, now in zip(of_two, placed, strict=True)
        )

        for restarted in range(3):
            with under_load(proxies, texts, counts):
                fleet.stop(restarted, with_hook)
                fleet.start(restarted)
            placed = placement()
            assert [index for index, _ in placed] == of_three
            assert all(is_cached for index, is_cached in placed if index != restarted)

        with under_load(proxies, texts, counts):
            fleet.replace_balancer(0)
        assert placement() == [(index, True) for index in of_three]

        with under_load(proxies, texts, counts):
            fleet.stop(2, with_hook)
        assert [index for index, _ in placement()] == of_two
        print(f"{sum(counts)} requests under load, none of which failed")
