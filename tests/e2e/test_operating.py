"""What an operator meets: variables, the config file, systemd, TLS and the shell."""

import gzip
import http.client
import json
import shutil
import socket
import ssl
import subprocess
import tomllib

import pytest
from servers import ROOT, WINGBEAT, free_ports, install, running, serve
from wire import COMPLETIONS, ENDLESS, call, eventually, metrics, text


def failure(*words, **env):
    result = subprocess.run([WINGBEAT, *words], env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    return result.stderr


def accepts(address, port):
    try:
        socket.create_connection((address, port)).close()
    except OSError:
        return False
    return True


@pytest.fixture
def own_network():
    """The start of a command that has both loopbacks, and every port, to itself."""
    install("debian_packages iproute2")
    return [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]


def test_both_loopbacks_answer_and_a_service_link_is_no_port(tiny_flags, own_network):
    script = """
        "$@" & trap 'kill $!' EXIT
        for host in 127.0.0.1 [::1]; do
            curl -gsf --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused $host:5000/health
        done
    """
    command = [*own_network, "sh", "-ec", script, "-", WINGBEAT, "serve", *tiny_flags]
    env = {"PATH": "/usr/bin:/usr/sbin:/bin:/sbin", "WINGBEAT_PORT": "tcp://10.0.0.1:5000"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert result.stdout == '{"status":"ok"}' * 2, result.stderr
    assert "ignoring WINGBEAT_PORT" in result.stderr


def test_a_bad_value_is_blamed_on_where_it_came_from(tiny_model, tmp_path):
    for name in ("PORT", "THREADS", "DTYPE", "BEGUN_LINES", "NO_SPECULATION", "HOST", "TRITON"):
        said = failure("serve", "--model", tiny_model, **{f"WINGBEAT_{name}": "a b"})
        assert f"WINGBEAT_{name}" in said, said
    assert "'--port <PORT>'" in failure("serve", "--port=x", WINGBEAT_PORT="1")
    assert "WINGBEAT_LOG takes" in failure("serve", "--host=a b", WINGBEAT_LOG="loud")
    config = tmp_path / "w.toml"
    for content, cause in [
        ("\nthreads = 0", "w.toml, line 2: invalid value '0' for 'threads"),
        ('host = "a b"', f"(--host is set by {config}, line 1)"),
        ('users = "nobody"', f"cannot read {tmp_path}/nobody"),
        (f'model = ["{tiny_model}", "{tiny_model}"]\nport = 0', "two models are named tiny-llama"),
    ]:
        config.write_text(content)
        assert cause in failure("serve", "--config", config)


def test_a_flag_outranks_the_file_and_the_file_a_variable(tiny_flags, tmp_path):
    (tmp_path / "w.toml").write_text(
        "\ufeffeditor-context = 100\r\nbegun_lines = 'prefix'\r\nmodel = 'no/such'\r\nport = 1\r\n"
    )
    env = {"WINGBEAT_CONFIG": str(tmp_path / "w.toml"), "WINGBEAT_BEGUN_LINES": "middle"}
    with serve(*tiny_flags, "--editor-context=200", env=env) as server:
        [model] = call(server, "/v1/models").json()["data"]
    assert (model["editor_context"], model["begun_lines"]) == (200, "prefix")


def test_the_systemd_unit_is_sound_and_its_command_serves_the_sample_config(tiny_model, tmp_path):
    install("debian_packages systemd")
    unit = (ROOT / "deploy/wingbeat.service").read_text()
    unit = unit.replace("/usr/local/bin/wingbeat", str(WINGBEAT))
    unit = unit.replace("/etc/wingbeat", str(tmp_path))
    (tmp_path / "wingbeat.service").write_text(unit)
    verify = ["systemd-analyze", "verify", tmp_path / "wingbeat.service"]
    verdict = subprocess.run(verify, capture_output=True, text=True)
    assert (verdict.returncode, verdict.stderr) == (0, "")

    config = (ROOT / "deploy/wingbeat.toml").read_text()
    for model in tomllib.loads(config)["model"]:
        config = config.replace(f'"{model["source"]}"', f'"{tiny_model}"')
    (tmp_path / "wingbeat.toml").write_text(config)
    (tmp_path / "users.txt").write_text("first key-1")
    [port], command = free_ports(1), unit.partition("ExecStart=")[2].partition("\n")[0].split()
    with running(command, port, {"WINGBEAT_PORT": str(port)}, "/health") as server:
        models = call(server, "/key/key-1/v1/models").json()["data"]
    assert [model["id"] for model in models] == ["code", "chat"]


def test_the_tls_front_end_streams_and_passes_on_a_hang_up(in_process, tmp_path):
    install("debian_packages haproxy openssl")
    pem, [port] = tmp_path / "wingbeat.pem", free_ports(1)
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    )
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    config = (ROOT / "deploy/tls.cfg").read_text()
    for old, new in [
        ("bind :443", f"bind 127.0.0.1:{port}"),
        ("/etc/haproxy/wingbeat.pem", str(pem)),
        ("127.0.0.1:5000", in_process.url.removeprefix("http://")),
    ]:
        assert old in config
        config = config.replace(old, new)
    (tmp_path / "tls.cfg").write_text(config)

    def send(path, body):
        trust = ssl.create_default_context(cafile=pem)
        connection = http.client.HTTPSConnection("localhost", port, context=trust, timeout=120)
        connection.request("POST", path, json.dumps(body))
        return connection

    def cancelled():
        return metrics(in_process)["wingbeat_requests_finished_total cancelled"]

    program = shutil.which("haproxy") or "/usr/sbin/haproxy"
    with subprocess.Popen([program, "-db", "-f", tmp_path / "tls.cfg"]) as haproxy:
        try:
            eventually(lambda: accepts("127.0.0.1", port))
            reply = json.load(send(COMPLETIONS, {"prompt": "def", "temperature": 0}).getresponse())
            assert reply["choices"][0]["text"] == text(in_process, "def")
            assert send("/nowhere", {}).getresponse().status == 404
            eventually(lambda: "at 127.0.0.1 through 127.0.0.1" in in_process.log())
            for stream in (True, False):
                before = cancelled()
                connection = send(COMPLETIONS, ENDLESS | {"stream": stream})
                eventually(lambda: metrics(in_process)["wingbeat_requests_running"])
                if stream:
                    with connection.getresponse() as response:
                        assert response.readline().startswith(b"data: ")
                connection.close()
                eventually(lambda before=before: cancelled() == before + 1, 20)
        finally:
            haproxy.terminate()


def test_https_on_the_plain_port_and_a_compressed_body_are_explained(tiny):
    connection = http.client.HTTPSConnection(tiny.url.removeprefix("http://"), timeout=60)
    with pytest.raises(ssl.SSLError):
        connection.request("GET", "/health")
    eventually(lambda: "this port speaks plain HTTP" in tiny.log())
    body = b'{"prompt": "a"}'
    refused = call(tiny, COMPLETIONS, gzip.compress(body), {"Content-Encoding": "GZIP"})
    assert "gzip" in refused.error(415)["message"]
    assert call(tiny, COMPLETIONS, body, {"Content-Encoding": "identity"}).status == 200


def test_bash_completes_commands_and_flags():
    script = """
        source <("$0" completions bash)
        for words in "wingbeat se" "wingbeat serve --use"; do
            COMP_WORDS=($words) COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _wingbeat wingbeat "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}"
        done
    """
    assert subprocess.check_output(["bash", "-c", script, WINGBEAT]) == b"serve\n--users\n"
