"""Each image is installed from its Dockerfile, and run with the commands, users and mounts of the manifests."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from lab.engine import VLLM
from laggard.agent.devices import NONE_KNOWN
from laggard.sdk import Recorder
from tests.deploy.containers import Container, Image, build, pid_namespace, private_network
from tests.deploy.files import COMPOSE, KUBERNETES, PARTS, ROOT, composed, environment_of, kustomized, pod_of, run
from tests.engine.calls import call
from tests.nvml.standin import StandIn
from tests.support.http_clickhouse import LOGIN

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1500)]

COLLECTOR, EVALUATOR = "192.0.2.1", "192.0.2.2"
HOSTS = f"127.0.0.1 localhost\n{COLLECTOR} collector laggard-collector.laggard.svc\n{EVALUATOR} laggard-evaluator\n"
USER, PASSWORD = map(quote, LOGIN.split(":"))
ON_A_CPU = ["--dtype=float32", "--enforce-eager", "--max-model-len=256", "--block-size=32", "--load-format=dummy"]
HUB = "import sys, huggingface_hub as h; h.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt'])"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return {part: build(part, tmp_path_factory.mktemp(part)) for part in PARTS}


@pytest.fixture(scope="module")
def example():
    return kustomized(KUBERNETES / "example")


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, example):
    """The test engine, which has no Laggard in it, in place of vLLM's image."""
    folder, venv = tmp_path_factory.mktemp("vllm"), VLLM.parents[1]
    assert not list(venv.glob("lib/*/site-packages/*laggard*"))
    [model] = pod_of(example["Deployment", "vllm"])["containers"][0]["args"]
    run(str(venv / "bin/python"), "-c", HUB, model, env=os.environ | {"HF_HUB_CACHE": str(folder / "root/models")})
    image = Image(folder / "root", entrypoint=[VLLM, "serve"])
    image.env |= {"HOME": "/tmp", "USER": "vllm", "HF_HUB_CACHE": "/models", "HF_HUB_OFFLINE": "1"}
    image.env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    image.env |= {"VLLM_CPU_OMP_THREADS_BIND": str(max(os.sched_getaffinity(0)))}
    return SimpleNamespace(image=image, venv=venv, model=model, api="http://127.0.0.1:8000")


@pytest.fixture
def site(tmp_path):
    """A network of its own, with the embedded engine behind ClickHouse's HTTP interface."""
    with private_network([COLLECTOR, EVALUATOR]), ExitStack() as running:
        command = [sys.executable, "-m", "tests.support.http_clickhouse", tmp_path / "clickhouse"]
        server = running.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
        running.callback(server.kill)
        (tmp_path / "hosts").write_text(HOSTS)

        def start(name, image, command, *, mounts, **options):
            mounts = [*mounts, (tmp_path / "hosts", "/etc/hosts", True)]
            container = Container(image, command, tmp_path / f"{name}.log", mounts=mounts, **options)
            running.callback(container.kill)
            return container

        yield SimpleNamespace(start=start, clickhouse=f"127.0.0.1:{int(server.stdout.readline())}")


def empty_dir(folder):
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)
    return folder


def listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def get(url, token=None, password=None):
    form = password and f"password={password}".encode()
    request = urllib.request.Request(url, form, {"Authorization": f"Bearer {token}"} if token else {})
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    try:
        with browser.open(request, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, ""


def rows(address, token, table):
    time.sleep(1)  # The stand-in answers one call at a time, and polling would starve the inserts.
    return json.loads(get(f"http://{address}:4318/api/v1/records?table={table}&start_ns=0", token)[1])["rows"]


def test_an_image_holds_its_own_extra_at_the_locked_versions(images):
    locked = set((ROOT / "requirements.lock").read_text().split())
    for part, image in images.items():
        found = [path.stem.lower().replace("_", "-") for path in image.root.glob("opt/laggard/lib/*/*/*.dist-info")]
        pins = {"==".join(name.rsplit("-", 1)) for name in found if not name.startswith("laggard-")}
        assert pins <= locked
        heavy = {pin.partition("=")[0] for pin in pins} & {"nvidia-ml-py", "aiohttp", "streamlit", "chdb", "pip"}
        assert heavy == {{"agent": "nvidia-ml-py", "collector": "aiohttp", "dashboard": "streamlit"}[part]}
        print(f"{part}: {int(run('du', '-sb', image.path('/opt/laggard')).split()[0]) / 1e6:.0f} MB")


@pytest.mark.parametrize(
    ("part", "env", "lacks"),
    [
        ("collector", {"LAGGARD_CLICKHOUSE": "http://127.0.0.1:8123"}, "token"),
        ("collector", {"LAGGARD_ALLOW_ANONYMOUS": "true"}, "--clickhouse"),
        ("dashboard", {}, "token"),
    ],
)
def test_an_image_says_what_it_lacks_and_does_not_listen(images, site, part, env, lacks):
    container = site.start(part, images[part], images[part].entrypoint + images[part].cmd, env=env, mounts=[])
    assert container.process.wait(120) == 2, container.log
    assert lacks in container.log


def test_the_compose_services_store_a_request_and_ask_for_a_login(images, site, tmp_path):
    folder = shutil.copytree(COMPOSE, tmp_path / "deploy/compose", ignore=shutil.ignore_patterns("secrets"))
    (tmp_path / "grafana").symlink_to(ROOT / "grafana")
    run(str(folder / "make-secrets.sh"))
    (folder / "secrets/clickhouse-password").write_text(PASSWORD)
    project, token = composed(folder), (folder / "secrets/read-token").read_text()
    binds = [each for service in project["services"].values() for each in service.get("volumes", [])]
    assert {Path(each["source"]).exists() for each in binds if each["type"] == "bind"} == {True}

    def start(name):
        service = project["services"][name]
        image = images[Path(service["build"]["dockerfile"]).parent.name]
        mounts = [
            (project["secrets"][each["source"]]["file"], each["target"], True) for each in service.get("secrets", [])
        ]
        mounts += [(empty_dir(tmp_path / f"{name}-tmp"), target, False) for target in service["tmpfs"]]
        for volume in service.get("volumes", []):
            if not (source := tmp_path / volume["source"]).exists():  # A new volume is a copy of the image's folder.
                run("cp", "-a", image.path(volume["target"]), source)
            mounts.append((source, volume["target"], volume.get("read_only")))
        words = [*(service["entrypoint"] or image.entrypoint), *service["command"]]
        command = [word.replace("$$", "$").replace("clickhouse:8123", site.clickhouse) for word in words]
        beside = os.getpid() if service.get("pid") == "host" else None
        return site.start(name, image, command, env=service.get("environment", {}), mounts=mounts, beside=beside)

    assert start("recorder").process.wait(60) == 0
    agent, collector, dashboard = map(start, PARTS)
    collector.wait_until(lambda: listens(COLLECTOR, 4318))
    agent.wait_until((tmp_path / "hand-over/agent.sock").exists)
    recorder = Recorder(socket=tmp_path / "hand-over/agent.sock", model="m")
    with recorder.request("one", prompt_tokens=3) as request:
        request.chunk()
    recorder.close()
    collector.wait_until(lambda: rows(COLLECTOR, token, "requests"))
    assert [(row["id"], row["replica"]) for row in rows(COLLECTOR, token, "requests")] == [("one", "vllm")]
    collector.wait_until(lambda: "\nlaggard_verdict_backlog 0" in get(f"http://{COLLECTOR}:4318/metrics", token)[1])
    dashboard.wait_until(lambda: listens(COLLECTOR, 8501))
    assert get(f"http://{COLLECTOR}:8501/")[0] == 401
    assert get(f"http://{COLLECTOR}:8501/", password=token)[0] == 200
    assert [each.stop(20) for each in (agent, collector, dashboard)] == [0, 0, 0]


def test_the_pod_records_an_unmodified_vllm_whatever_its_sidecar_goes_through(images, example, vllm, site, tmp_path):
    secret = {"write-token": "w" * 32, "read-token": "r" * 32}
    secret["clickhouse"] = f"http://{USER}:{PASSWORD}@{site.clickhouse}/laggard"
    [config] = [each["data"] for (kind, _), each in example.items() if kind == "ConfigMap"]

    def fill(workload):
        for volume in pod_of(workload)["volumes"]:
            files = {item["path"]: secret[item["key"]] for item in volume.get("secret", {}).get("items", [])}
            for name, text in (config if "configMap" in volume else files).items():
                (empty_dir(tmp_path / workload["metadata"]["name"] / volume["name"]) / name).write_text(text)

    def start(workload, container, image, *, env=None, mounts=(), more=(), beside=None):
        folder = tmp_path / workload["metadata"]["name"]
        context = pod_of(workload).get("securityContext", {}) | container["securityContext"]
        own = [
            (empty_dir(folder / each["name"]), each["mountPath"], each.get("readOnly"))
            for each in container["volumeMounts"]
        ]
        return site.start(
            f"{folder.name}/{container['name']}",
            image,
            [*container.get("command", image.entrypoint), *container.get("args", []), *more],
            env=environment_of(container, secret) | (env or {}),
            mounts=[*own, *mounts],
            user=f"{context['runAsUser']}:{context.get('runAsGroup', 0)}",
            beside=beside,
        )

    def serve(kind, name, part, address, port):
        fill(workload := example[kind, name])
        container = start(workload, pod_of(workload)["containers"][0], images[part], env={"LAGGARD_HOST": address})
        container.wait_until(lambda: listens(address, port))
        return container

    def ask():
        answer = call(vllm, "/v1/completions", {"prompt": "Once upon a time", "stream": True})
        assert answer.status == 200
        return answer.id

    def stored(table):
        return rows(EVALUATOR, secret["read-token"], table)

    evaluator = serve("StatefulSet", "laggard-evaluator", "collector", EVALUATOR, 4318)
    collector = serve("Deployment", "laggard-collector", "collector", COLLECTOR, 4318)
    dashboard = serve("Deployment", "laggard-dashboard", "dashboard", EVALUATOR, 8501)
    assert get(f"http://{COLLECTOR}:4318/healthz")[0] == 200

    pod, gpus = example["Deployment", "vllm"], StandIn(tmp_path / "nvml", gpus=8)
    hand_over, sidecar = pod_of(pod)["initContainers"]
    with pid_namespace() as pause:
        assert start(pod, hand_over, images["agent"], beside=pause).process.wait(60) == 0
        driver = [(tmp_path / "nvml", tmp_path / "nvml", True)]
        agent = start(pod, sidecar, images["agent"], env=gpus.env, mounts=driver, beside=pause)
        mounts = [(vllm.venv, vllm.venv, True), (empty_dir(tmp_path / "tmp"), "/tmp", False)]
        engine = start(pod, pod_of(pod)["containers"][0], vllm.image, mounts=mounts, more=ON_A_CPU, beside=pause)

        # The Secret does not exist yet.
        engine.wait_until(lambda: "Application startup complete" in engine.log, 900)
        ids = {ask()}
        fill(pod)
        agent.wait_until(lambda: stored("requests"))
        assert (engine.main.uids().real, agent.main.uids().real) == (2000, 10001)
        agent.wait_until(lambda: {row["process"] for row in stored("host")} >= {"api", "engine"})
        agent.wait_until(lambda: NONE_KNOWN in stored("agents")[-1]["not_visible"])

        [killed] = agent.main.children()
        killed.kill()
        ids.add(ask())
        agent.wait_until(lambda: len(stored("requests")) == 2)

        agent.wait_until(lambda: time.time_ns() - stored("agents")[-1]["t_ns"] < 3e9, 300)  # No backlog is left.
        ids.add(ask())
        engine.stop(60)
        assert agent.stop(15) == 0

    requests = stored("requests")
    assert ({row["id"] for row in requests}, len(requests), stored("gpus")) == (ids, 3, [])
    for row in requests:
        assert (row["replica"], row["output_tokens"]) == ("vllm-7d9f-x2.chat", 8)
        assert row["labels"] == {"pod": "vllm-7d9f-x2", "node": "gpu-node-3", "version": "v41"}
    assert stored("steps")
    assert [each.stop(30) for each in (dashboard, collector, evaluator)] == [0, 0, 0]
