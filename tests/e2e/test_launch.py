"""What `wingbeat-launch` hands to Triton and the proxy. Other tests run it with the real Triton."""

import shutil
import subprocess
from pathlib import Path

import pytest
from servers import free_ports
from tensors import STREAMING, UNARY, release

FAUXPILOT = 'parameters { value { string_value: "1" } key: "tensor_para_size" }'


@pytest.fixture
def launch(tmp_path):
    """Runs it on a FauxPilot config, with a `tritonserver` that prints what it was given."""
    for folder in ("bin", "tmp", f"models/{UNARY}"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "models" / UNARY / "config.pbtxt").write_text(FAUXPILOT)
    (tmp_path / "bin/tritonserver").write_text('#!/bin/sh\nenv\nprintf "%s\\n" "$@"\nexit 7')
    (tmp_path / "bin/tritonserver").chmod(0o755)
    (tmp_path / "bin/linked").symlink_to(f"{release().name}/bin/wingbeat-launch")
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "TMPDIR": tmp_path / "tmp"}

    def run(*words, **settings):
        variables = env | {"WINGBEAT_REPOSITORY": "models"} | settings
        options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
        return subprocess.run(["linked", *words], timeout=60, **options)

    return run


def repositories(result):
    lines = result.stdout.splitlines()
    return [Path(lines[at + 1]) for at, line in enumerate(lines) if line == "--model-repository"]


def test_options_and_the_exit_status_pass_through(launch):
    options = ["--help", "--", "a b", "-V"]
    result = launch("triton", *options, WINGBEAT_THREADS="", WINGBEAT_REPOSITORY="")
    assert (result.returncode, result.stdout.splitlines()[-4:]) == (7, options)
    assert repositories(result) == [Path(release().name).resolve() / "model_repository"]
    assert "WINGBEAT_" not in result.stdout.replace(release().name, "")
    assert "--drain-timeout" in launch("proxy", "--help").stdout


def test_triton_is_told_to_make_no_pool_on_any_gpu(launch):
    def pools(**settings):
        lines = launch("triton", **settings).stdout.splitlines()
        return [line.partition("=")[2] for line in lines if line.startswith("--cuda-memory-pool")]

    assert pools(CUDA_VISIBLE_DEVICES="2,3") == ["0:0", "1:0"]
    assert pools() == [f"{gpu}:0" for gpu in range(16)]


def test_every_start_uses_one_folder_and_finds_the_configs_changes(launch, tmp_path):
    own, added = repositories(launch("triton"))
    assert own == tmp_path / "models"
    with open(own / UNARY / "config.pbtxt", "ab") as config:
        config.write(
            b'\n# caf\xe9\nparameters < key: "model" value { string_value: "name" "=a/b" } >'
        )
    again = launch("triton")
    assert repositories(again) == [own, added]
    assert f"WINGBEAT_MODEL=name={own / UNARY}\n" in again.stdout
    assert f'"name={own / UNARY}"' in (added / STREAMING / "config.pbtxt").read_text()
    assert list((tmp_path / "tmp").iterdir()) == [added]
    assert list(added.iterdir()) == [added / STREAMING]
    shutil.copytree(own, tmp_path / "other")
    assert repositories(launch("triton", WINGBEAT_REPOSITORY="other"))[1] != added


def test_a_folder_that_is_not_private_is_refused(launch, tmp_path):
    _, added = repositories(launch("triton"))
    added.chmod(0o777)
    assert "another user can write" in launch("triton").stderr
    added.chmod(0o700)
    added.symlink_to(added.rename(tmp_path / "elsewhere"))
    assert "it is a link" in launch("triton").stderr


def test_mistakes_are_named(launch, tmp_path):
    def fails(status, phrase, *words, **settings):
        result = launch(*words, **settings)
        assert result.returncode == status and phrase in result.stderr, result.stderr

    fails(2, "health HOST:PORT")
    fails(2, "triton, proxy, health or ready", "serve")
    fails(2, "HOST:PORT", "health")
    fails(1, "refused", "health", f"127.0.0.1:{free_ports(1)[0]}")
    fails(1, "`wingbeat init` writes one", "proxy", WINGBEAT_REPOSITORY="tmp")
    (tmp_path / "bin/tritonserver").unlink()
    fails(1, "cannot run tritonserver", "triton")
    (tmp_path / "models" / UNARY / "config.pbtxt").write_text(FAUXPILOT[:-1])
    fails(1, "config.pbtxt is malformed", "triton")
    (tmp_path / "models/py-model").mkdir()
    fails(1, "is a py-model", "triton")
