"""The manifests and the chart on a real API server. It has no nodes, so nothing is started."""

import copy
import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import yaml

from lab.process import eventually
from tests.deploy.containers import private_network
from tests.deploy.files import (
    CHART,
    EVERY_OPTION,
    KUBERNETES,
    by_name,
    documents,
    kustomized,
    named,
    pod_of,
    run,
    templated,
    tool,
)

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
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "ca.pem")}
    config = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": {"token": "test"}}]}
    config |= {"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
    (folder / "config").write_text(yaml.safe_dump(config))

    def call(*arguments, objects=(), program="kubectl"):
        client = [tool(program), "--kubeconfig=config"]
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


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_component_adds_to_labelled_workloads_and_takes_nothing_away(kubectl, tmp_path, engine):
    mine, _ = documents(f"example/{engine}.yaml")
    confined = pod_of(mine)["containers"][0]["securityContext"]
    pod_of(mine)["initContainers"] = [{"name": "fetch", "image": "any", "securityContext": confined}]
    stateful = {**mine, "kind": "StatefulSet", "spec": {**mine["spec"], "serviceName": engine}}
    other = {**mine, "metadata": {"name": "other"}}
    shutil.copytree(KUBERNETES / "sidecar", tmp_path / "sidecar")
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump_all(json.loads(json.dumps([mine, stateful, other]))))
    run("kustomize", "create", "--resources=mine.yaml", cwd=tmp_path)
    run("kustomize", "edit", "add", "component", "sidecar", cwd=tmp_path)

    built = kustomized(tmp_path)
    assert built["Deployment", "other"] == other
    for kind in ("Deployment", "StatefulSet"):
        before, after = pod_of(mine), pod_of(built[kind, engine])
        assert named(after["initContainers"]).keys() == {"fetch", "laggard-recorder", "laggard-agent"}
        [old], [new] = before["containers"], after["containers"]
        assert named(new["env"]).keys() - named(old["env"]).keys() == {"PYTHONPATH", "LAGGARD_SOCKET"}
        for key, value in old.items():
            assert all(each in new[key] for each in value) if isinstance(value, list) else new[key] == value
    done = dry_run(kubectl, built.values())
    assert (done.returncode, done.stderr) == (0, "")


def test_helm_installs_and_upgrades_the_chart_and_its_pods_are_admitted(kubectl):
    def helm(*arguments, values):
        done = kubectl(*arguments, "prod", CHART, "--namespace=laggard", "--values=-", objects=[values], program="helm")
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr

    helm("install", values={})
    helm("upgrade", values=EVERY_OPTION | {"serviceMonitor": {}, "evaluator": {"histograms": ["replica"]}})
    listed = json.loads(kubectl("get", "deployments,statefulsets,configmaps", "--namespace=laggard", "-o=json").stdout)
    installed = by_name(listed["items"])
    assert ("ConfigMap", "prod-laggard-grafana-prometheus") in installed
    pods = [as_pod(each) for (kind, name), each in installed.items() if kind != "ConfigMap" and "prod" in name]
    done = dry_run(kubectl, pods)
    assert (done.returncode, done.stderr, len(pods)) == (0, "", 3)


@pytest.mark.parametrize(("engine", "kind"), [("vllm", "Deployment"), ("sglang", "StatefulSet")])
def test_the_charts_patch_adds_the_sidecar_to_a_workload_that_is_there(kubectl, engine, kind):
    mine, _ = documents(f"example/{engine}.yaml")
    mine |= {"kind": kind, "metadata": {"name": "running"}}
    assert kubectl("create", "--namespace=laggard", "-f", "-", objects=[mine]).returncode == 0
    patch = templated({"sidecar": {"patch": engine, "workload": f"{kind}/running"}}).values()
    done = kubectl(
        "patch", f"{kind}/running", "--namespace=laggard", "--patch-file=/dev/stdin", "-o=json", objects=patch
    )
    assert (done.returncode, done.stderr) == (0, "")
    pod = json.loads(dry_run(kubectl, [as_pod(json.loads(done.stdout))], "--output=json").stdout)
    [container] = pod["spec"]["containers"]
    assert (pod["status"]["qosClass"], "LAGGARD_SOCKET" in named(container["env"])) == ("Guaranteed", True)


@pytest.mark.skipif("SERVICE_MONITOR_CRD" not in os.environ, reason="needs the path of the Prometheus Operator's CRD")
def test_the_operators_schema_takes_the_service_monitor(kubectl):
    assert kubectl("create", "-f", os.environ["SERVICE_MONITOR_CRD"]).returncode == 0
    monitor = templated(EVERY_OPTION)["ServiceMonitor", "laggard"]
    eventually(lambda: dry_run(kubectl, [monitor]).returncode == 0)
    monitor["spec"]["endpoints"][0]["bearer"] = "misspelt"
    assert "unknown field" in dry_run(kubectl, [monitor]).stderr
