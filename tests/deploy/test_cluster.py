"""The manifests, through Kustomize to a real API server. It has no nodes, so nothing is started."""

import copy
import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import yaml

from lab.process import eventually
from tests.deploy.containers import private_network
from tests.deploy.files import KUBERNETES, documents, kustomized, named, pod_of, run, tool

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

ADDRESS = "192.0.2.1"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens").write_text("test,admin,1,system:masters\n")
    server = f"""
        --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address={ADDRESS}
        --tls-cert-file=server.pem --tls-private-key-file=server.pem --token-auth-file=tokens
        --service-account-issuer=test --service-account-key-file=server.pem
        --service-account-signing-key-file=server.pem --service-cluster-ip-range=198.51.100.0/24
        --disable-admission-plugins=ServiceAccount
    """
    client = [tool("kubectl"), "--server=https://127.0.0.1:6443", "--token=test", "--certificate-authority=ca.pem"]

    def call(*arguments, objects=()):
        options = {"input": yaml.safe_dump_all(objects), "cwd": folder, "env": {"HOME": str(folder)}}
        return subprocess.run([*client, *arguments], capture_output=True, text=True, **options)

    with private_network([ADDRESS]), (folder / "log").open("w") as log, ExitStack() as running:
        for command in ([tool("etcd")], [tool("kube-apiserver"), *server.split()]):
            process = running.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            running.callback(process.kill)
        eventually(lambda: call("get", "--raw=/readyz").returncode == 0, 300, f"see {log.name}")
        assert call("apply", "-f", "-", objects=documents("laggard/namespace.yaml")).returncode == 0
        yield call


@pytest.fixture(scope="module")
def example():
    return kustomized(KUBERNETES / "example")


def dry_run(kubectl, objects, *more):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--namespace=laggard"]
    return kubectl("apply", *flags, *more, "-f", "-", objects=objects)


def as_pod(workload):
    """Pod Security enforces on pods, and only warns of their controllers."""
    spec = copy.deepcopy(pod_of(workload))
    for claim in workload["spec"].get("volumeClaimTemplates", []):
        spec["volumes"].append({"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "any"}})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": workload["metadata"]["name"]}, "spec": spec}


def test_everything_is_admitted_at_the_restricted_level(kubectl, example):
    pods = [as_pod(each) for each in example.values() if "template" in each.get("spec", {})]
    done = dry_run(kubectl, [*example.values(), *pods])
    assert (done.returncode, done.stderr, len(pods)) == (0, "", 4)
    assert len(done.stdout.splitlines()) == len(example) + len(pods)


@pytest.mark.parametrize(
    ("fault", "answer"), [({"securityContext": {}}, "violates PodSecurity"), ({"restart": "Always"}, "unknown field")]
)
def test_the_server_refuses_a_planted_fault(kubectl, example, fault, answer):
    pod = as_pod(example["Deployment", "vllm"])
    pod["spec"]["initContainers"][1].update(fault)
    done = dry_run(kubectl, [pod])
    assert done.returncode == 1
    assert answer in done.stderr


def test_a_guaranteed_pod_stays_one_and_claims_one_gpu(kubectl, example):
    pod = json.loads(dry_run(kubectl, [as_pod(example["Deployment", "vllm"])], "--output=json").stdout)
    assert pod["status"]["qosClass"] == "Guaranteed"
    containers = [*pod["spec"]["initContainers"], *pod["spec"]["containers"]]
    assert [each["resources"]["requests"].get("nvidia.com/gpu") for each in containers] == [None, None, "1"]


def test_the_component_adds_to_labelled_workloads_and_takes_nothing_away(kubectl, tmp_path):
    mine, _ = documents("example/vllm.yaml")
    confined = pod_of(mine)["containers"][0]["securityContext"]
    pod_of(mine)["initContainers"] = [{"name": "fetch", "image": "any", "securityContext": confined}]
    stateful = {**mine, "kind": "StatefulSet", "spec": {**mine["spec"], "serviceName": "vllm"}}
    other = {**mine, "metadata": {"name": "other"}}
    shutil.copytree(KUBERNETES / "sidecar", tmp_path / "sidecar")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump_all(json.loads(json.dumps([mine, stateful, other]))))
    run("kustomize", "create", "--resources=mine.yaml", cwd=tmp_path)
    run("kustomize", "edit", "add", "component", "sidecar", cwd=tmp_path)

    built = kustomized(tmp_path)
    assert built["Deployment", "other"] == other
    for kind in ("Deployment", "StatefulSet"):
        before, after = pod_of(mine), pod_of(built[kind, "vllm"])
        assert named(after["initContainers"]).keys() == {"fetch", "laggard-recorder", "laggard-agent"}
        [old], [new] = before["containers"], after["containers"]
        assert named(new["env"]).keys() - named(old["env"]).keys() == {"PYTHONPATH", "LAGGARD_SOCKET"}
        for key, value in old.items():
            assert all(each in new[key] for each in value) if isinstance(value, list) else new[key] == value
    done = dry_run(kubectl, built.values())
    assert (done.returncode, done.stderr) == (0, "")
