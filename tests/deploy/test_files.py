"""The deployment files against Laggard's own parser and settings, and the rules that protect the engine."""

import hashlib
import json
import os
import re
import signal
import stat
import subprocess
from pathlib import Path

import pytest
import yaml

import laggard
from lab.process import eventually
from laggard.cli.parser import build_parser
from laggard.records import wire
from tests.deploy.files import (
    CHART,
    COMPOSE,
    KUBERNETES,
    PARTS,
    ROOT,
    documents,
    environment_of,
    in_bytes,
    instructions,
    named,
    pod_of,
)

POD = pod_of(documents("sidecar/pod.yaml")[0])
HAND_OVER, SIDECAR = POD["initContainers"]
SERVICES = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
SECRET = {"clickhouse": "http://user:password@db:8123/laggard", "webhook": "slack+https://example.com/hook"}


def fake_laggard(folder, script):
    (folder / "laggard").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "laggard").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize("part", PARTS)
def test_an_image_installs_its_own_extra_and_starts_its_part_without_root(part):
    last = dict(instructions(part))
    assert re.findall(r"'\.\[(.*)]'", (ROOT / part / "Dockerfile").read_text()) == [part]
    assert int(last["USER"].partition(":")[0]) > 0  # A kubelet cannot check a name.
    assert build_parser().parse_args(json.loads(last["CMD"])).handler == f"parts:{part}"


def test_the_sidecar_knows_its_pod_and_meets_the_engine_on_the_shared_volume(settings):
    agent, [engine] = settings("agent", ["agent"], environment_of(SIDECAR)), POD["containers"]
    assert agent.labels == {"pod": "vllm-7d9f-x2", "node": "gpu-node-3", "version": "v41"}
    assert (agent.own_gpus, POD["shareProcessNamespace"]) == (True, True)
    [shared] = {named(each["volumeMounts"])["laggard-hand-over"]["mountPath"] for each in (HAND_OVER, SIDECAR, engine)}
    told = environment_of(engine)
    assert (told[wire.SOCKET_ENV], agent.socket_path.parent) == (agent.socket, Path(shared))
    assert f"laggard recorder {told['PYTHONPATH']} " in HAND_OVER["command"][-1]
    assert Path(told["PYTHONPATH"]).parent == Path(shared)
    assert named(SIDECAR["volumeMounts"])["laggard-spool"]["mountPath"] == agent.data
    assert in_bytes(named(POD["volumes"])["laggard-spool"]["emptyDir"]["sizeLimit"]) >= 2 * agent.spool_mb * 1e6


def test_nothing_added_to_the_pod_can_hold_the_engine_back():
    assert SIDECAR["restartPolicy"] == "Always"
    assert "restartPolicy" not in HAND_OVER
    for container in POD["initContainers"]:
        assert not container.keys() & {"readinessProbe", "startupProbe", "livenessProbe", "lifecycle", "envFrom"}
        assert not re.search("secretKeyRef|configMapKeyRef", json.dumps(container))
        resources = container["resources"]
        assert (resources["requests"], resources["limits"].keys()) == (resources["limits"], {"cpu", "memory"})
    for volume in POD["volumes"]:
        assert "emptyDir" in volume or volume["secret"]["optional"]
    assert POD.keys() == {"shareProcessNamespace", "initContainers", "containers", "volumes"}


def test_the_engines_pod_gets_the_write_token_alone():
    assert [item["key"] for volume in POD["volumes"] for item in volume.get("secret", {}).get("items", [])] == [
        "write-token"
    ]


@pytest.mark.parametrize("script", ["exit 2", "kill -SEGV $$"])
def test_a_failed_hand_over_lets_the_pod_start(tmp_path, script):
    done = subprocess.run(HAND_OVER["command"], env=fake_laggard(tmp_path, script), capture_output=True, cwd=tmp_path)
    assert done.returncode == 0
    assert b"without Laggard" in done.stdout


def test_the_sidecar_outlives_a_crashed_agent_and_waits_for_its_last_flush(tmp_path):
    script = """
        [ -e crashed ] || { touch crashed; kill -KILL $$; }
        trap 'sleep 0.3; echo flushed >> said; exit' TERM
        echo "$* within $(ulimit -d) KiB" > said
        while :; do sleep 0.05; done
    """
    assert ("COPY", f"agent/sidecar.sh {SIDECAR['command'][1]}") in instructions("agent")
    env, said = environment_of(SIDECAR) | fake_laggard(tmp_path, script), tmp_path / "said"
    with subprocess.Popen(["sh", ROOT / "agent/sidecar.sh"], env=env, cwd=tmp_path) as sidecar:
        try:
            eventually(lambda: said.exists() and said.read_text())
        finally:
            sidecar.send_signal(signal.SIGTERM)
    assert (sidecar.returncode, said.read_text()) == (0, "agent within 786432 KiB\nflushed\n")


def workload_and_service(name):
    by_kind = {each["kind"]: each for each in documents(f"laggard/{name}.yaml")}
    return by_kind.get("Deployment") or by_kind["StatefulSet"], by_kind["Service"]


def test_exactly_one_collector_evaluates_and_the_others_find_theirs(settings):
    evaluating, ports = 0, {}
    for name in ("collectors", "evaluator"):
        workload, service = workload_and_service(name)
        [own] = pod_of(workload)["containers"]
        collector = settings("collector", own["args"], environment_of(own, SECRET))
        assert all([collector.clickhouse, collector.write_token_file, collector.read_token_file])
        assert bool(collector.slo) == bool(collector.webhook) == collector.evaluate
        assert [port["containerPort"] for port in own["ports"]] == [collector.port, collector.grpc_port]
        assert service["spec"]["selector"] == workload["spec"]["template"]["metadata"]["labels"]
        evaluating += collector.evaluate * workload["spec"]["replicas"]
        ports[service["metadata"]["name"]] = collector.port
    assert evaluating == 1
    [dashboard] = pod_of(workload_and_service("dashboard")[0])["containers"]
    reads, writes = settings("dashboard", dashboard["args"], {}), settings("agent", ["agent"], environment_of(SIDECAR))
    assert reads.collector == f"http://laggard-evaluator:{ports['laggard-evaluator']}"
    assert writes.collector == f"http://laggard-collector.laggard.svc:{ports['laggard-collector']}"


def test_the_plain_manifests_were_written_from_this_chart():
    sources = sorted([*CHART.glob("*.yaml"), *CHART.glob("templates/*")], key=str)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    written = re.findall(r"from the Helm chart \((\w+)\)", "".join(map(Path.read_text, KUBERNETES.rglob("*.yaml"))))
    assert written == [digest] * 5, "run deploy/render.sh"


def test_sglangs_pod_gets_what_vllms_gets():
    pod = pod_of(documents("sidecar/sglang.yaml")[0])
    assert pod == POD | {"containers": [POD["containers"][0] | {"name": "sglang"}]}


def test_the_chart_and_the_example_name_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == laggard.__version__
    assert {image["newTag"] for image in documents("example/kustomization.yaml")[0]["images"]} == {laggard.__version__}


@pytest.mark.parametrize(("part", "roles"), [("agent", "write"), ("collector", "write read"), ("dashboard", "read")])
def test_a_compose_service_gets_only_the_tokens_that_it_needs(settings, part, roles):
    service = SERVICES[part]
    loaded = settings(part, service["command"], service.get("environment", {}))
    mounted = {f"/run/secrets/{name}" for name in service["secrets"] if name.endswith("-token")}
    assert {getattr(loaded, f"{role}_token_file") for role in roles.split()} == mounted
    assert (loaded.evaluate, loaded.allow_anonymous) == (part == "collector", False)


def test_compose_publishes_on_loopback_and_needs_nothing_for_the_engine():
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert {needed["required"] for needed in SERVICES["vllm"]["depends_on"].values()} == {False}
    assert SERVICES["vllm"]["environment"]["PYTHONPATH"] == SERVICES["recorder"]["command"][1]


def test_each_secret_is_made_once_at_random_and_kept_private(tmp_path):
    def made():
        subprocess.run([script], check=True, capture_output=True)
        return {file.name: file.read_text() for file in (tmp_path / "secrets").iterdir()}

    script = tmp_path / "make-secrets.sh"
    script.symlink_to(COMPOSE / script.name)
    secrets = made()
    assert secrets.keys() == {name for service in SERVICES.values() for name in service.get("secrets", [])}
    assert len({text for text in secrets.values() if re.fullmatch("[0-9a-f]{48}", text)}) == len(secrets)
    assert (made(), stat.S_IMODE((tmp_path / "secrets").stat().st_mode)) == (secrets, 0o700)


def test_grafanas_user_gets_the_secret_in_place_of_the_placeholder():
    [placeholder] = re.findall(r'sed "s/(.*?)/', (COMPOSE / "clickhouse-reader.sh").read_text())
    assert f"IDENTIFIED BY '{placeholder}'" in (ROOT / "grafana/clickhouse/reader.sql").read_text()
