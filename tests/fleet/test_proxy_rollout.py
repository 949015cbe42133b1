"""A proxy is replaced under load, with the manifest's variables, probes and preStop hook.

A list of one proxy stands for the Service's endpoints.
"""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from manifests import container, is_listening, variables
from servers import free_ports, frozen, oracle, serve
from tensors import bare_triton
from wire import COMPLETIONS, Reply, begin, call, eventually, joined

KEY = {"Authorization": "Bearer key-1"}
SHORT = {"prompt": "a", "max_tokens": 60, "ignore_eos": True, "temperature": 0, "stream": True}
LONG = SHORT | {"max_tokens": 3000}


@contextlib.contextmanager
def pod(triton, folder):
    manifest = container("Deployment", "proxy")
    (folder / "users.txt").write_text("ana key-1")
    here = {
        "HOME": str(folder),
        "WINGBEAT_HOST": "127.0.0.1",
        "WINGBEAT_TRITON": triton.grpc,
        "WINGBEAT_METRICS_ADDRESS": f"127.0.0.1:{free_ports(1)[0]}",
        "WINGBEAT_USERS": str(folder / "users.txt"),
    }
    assert here.keys() <= variables(manifest).keys()
    env, started = variables(manifest) | here, manifest["startupProbe"]["httpGet"]["path"]
    with serve("--model", oracle("tiny-llama"), env=env, ready=started) as proxy:
        # The kubelet sends no key, and names the pod by its address.
        for probe in ["readinessProbe", "livenessProbe"]:
            path = manifest[probe]["httpGet"]["path"]
            assert call(proxy, path, headers={"Host": "10.1.2.3:5000"}).status == 200
        assert call(proxy, COMPLETIONS, SHORT).status == 401
        yield proxy


def text_of(reply):
    return joined(reply.events())[0]["text"]


def test_a_proxy_is_replaced_with_no_failed_or_cut_request(tmp_path):
    stop, hook = threading.Event(), container("Deployment", "proxy")["lifecycle"]["preStop"]

    def client():
        texts = set()
        while not stop.is_set():
            texts.add(text_of(call(endpoints[0], COMPLETIONS, SHORT, KEY)))
        return texts

    with (
        bare_triton(model=oracle("tiny-llama"), threads=1) as triton,
        pod(triton, tmp_path) as old,
        ThreadPoolExecutor(4) as pool,
    ):
        endpoints = [old]
        short, long = (text_of(call(old, COMPLETIONS, body, KEY)) for body in (SHORT, LONG))
        clients = [pool.submit(client) for _ in range(4)]
        with pod(triton, tmp_path) as new, contextlib.ExitStack() as stack:
            stack.callback(lambda: (stop.set(), pool.shutdown()))
            endpoints[0] = new
            subprocess.run(hook["exec"]["command"], check=True)
            with begin(old, COMPLETIONS, LONG, KEY) as running:
                # Freezing Triton makes sure that the stream has not ended when the signal arrives.
                with frozen(triton.process):
                    old.process.terminate()
                    eventually(lambda: not is_listening(int(old.url.rpartition(":")[2])))
                    assert old.process.poll() is None
                assert text_of(Reply(running.status, running.headers, running.read())) == long
            assert old.process.wait(30) == 0
            assert "was cut short" not in old.log() and " finished after " in new.log()
        assert [each.result() for each in clients] == [{short}] * 4
