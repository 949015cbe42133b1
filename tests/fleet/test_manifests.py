"""A real Kubernetes API server validates the manifests. It has no nodes, so no pod runs."""

import copy
import json
import subprocess

import pytest
from manifests import BIN, FOLDER, daemon, find, objects
from servers import free_ports
from wire import eventually

WORKLOADS = [("StatefulSet", "triton"), ("Deployment", "balancer"), ("Deployment", "proxy")]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    client, peer, api = free_ports(3)
    key, tokens = folder / "key.pem", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    tokens.write_text("secret,admin,1,system:masters\n")
    client_url, peer_url = (f"http://127.0.0.1:{port}" for port in (client, peer))
    etcd = [
        f"--data-dir={folder}/etcd",
        *(f"--{name}-client-urls={client_url}" for name in ("listen", "advertise")),
        *(f"--{name}-peer-urls={peer_url}" for name in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peer_url}",
    ]
    server = [
        f"--etcd-servers={client_url}",
        *(f"--{name}-address=127.0.0.1" for name in ("bind", "advertise")),
        "--endpoint-reconciler-type=none",
        f"--secure-port={api}",
        f"--cert-dir={folder}",
        f"--token-auth-file={tokens}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        *(f"--service-account-{name}-file={key}" for name in ("key", "signing-key")),
        # No controller runs here to create each namespace's service account.
        "--disable-admission-plugins=ServiceAccount",
    ]

    def run(*arguments, given=None):
        command = [BIN / "kubectl", f"--server=https://127.0.0.1:{api}", "--token=secret"]
        command += [f"--certificate-authority={folder}/apiserver.crt", "--warnings-as-errors"]
        text, env = json.dumps(given), {"HOME": folder}
        return subprocess.run(
            [*command, *arguments], input=text, env=env, capture_output=True, text=True
        )

    with (
        daemon(BIN / "etcd", *etcd, port=client, log=folder / "etcd.log"),
        daemon(BIN / "kube-apiserver", *server, port=api, log=folder / "api.log"),
    ):
        eventually(lambda: run("get", "--raw=/readyz").returncode == 0, 180)
        yield run


def pod_of(workload):
    template = copy.deepcopy(workload["spec"]["template"])
    template["metadata"] |= {"name": "pod", "namespace": workload["metadata"]["namespace"]}
    return template | {"apiVersion": "v1", "kind": "Pod"}


@pytest.mark.parametrize("fleet", ["cpu", "gpu"])
def test_the_api_server_accepts_a_fleet_and_its_pods(kubectl, fleet):
    def create(pod):
        return kubectl("create", "--validate=strict", "--dry-run=server", "-f", "-", given=pod)

    applied = kubectl("apply", "--validate=strict", "--kustomize", FOLDER / fleet)
    assert applied.returncode == 0, applied.stderr
    assert len(applied.stdout.splitlines()) == len(objects(fleet))
    for kind, name in WORKLOADS:
        pod = pod_of(find(fleet, kind, name))
        assert create(pod).returncode == 0, create(pod).stderr
        # These two refusals show that the server really checks the pods.
        pod["spec"]["securityContext"]["runAsUser"] = 0
        assert "violates PodSecurity" in create(pod).stderr
        pod["spec"]["misspelt"] = True
        assert "unknown field" in create(pod).stderr


@pytest.mark.parametrize("fleet", ["cpu", "gpu"])
def test_the_objects_refer_to_each_other(fleet):
    """The API server checks none of this."""
    for kind, name in WORKLOADS:
        template = find(fleet, kind, name)["spec"]["template"]
        [container] = template["spec"]["containers"]
        service = find(fleet, "Service", name)["spec"]
        budget = find(fleet, "PodDisruptionBudget", name)["spec"]
        labels = template["metadata"]["labels"]
        assert service["selector"] == budget["selector"]["matchLabels"] == labels
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert all(ports[port["name"]] == port["port"] for port in service["ports"])
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
            assert "exec" in container[probe] or container[probe]["httpGet"]["port"] in ports
    haproxy = find(fleet, "ConfigMap", "balancer")["data"]["haproxy.cfg"]
    autoscaler = find(fleet, "HorizontalPodAutoscaler", "triton")["spec"]
    assert haproxy.count("\n    server triton-") == autoscaler["maxReplicas"]
