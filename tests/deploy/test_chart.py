"""What real Helm makes of the chart, against Laggard's own settings. `test_cluster.py` installs it."""

import json
import shutil
import subprocess

import pytest
import yaml

from laggard.grafana.__main__ import generate
from tests.deploy.files import (
    CHART,
    EVERY_OPTION,
    KUBERNETES,
    ROOT,
    by_name,
    environment_of,
    in_bytes,
    named,
    pod_of,
    run,
    templated,
)

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs `helm` on PATH")

SECRET = {"clickhouse": "http://user:password@db:8123/laggard"}
ENGINES_OWN = """
kind: Deployment
metadata: {name: mine}
spec:
  template:
    spec:
      shareProcessNamespace: true
      initContainers: {{- include "laggard.sidecar.initContainers" .Subcharts.laggard | nindent 8 }}
      containers:
        - name: server
          env: {{- include "laggard.sidecar.env" .Subcharts.laggard | nindent 12 }}
          volumeMounts: {{- include "laggard.sidecar.volumeMounts" .Subcharts.laggard | nindent 12 }}
      volumes: {{- include "laggard.sidecar.volumes" .Subcharts.laggard | nindent 8 }}
"""


@pytest.fixture(scope="module")
def full():
    return templated(EVERY_OPTION, "prod")


def test_the_plain_manifests_are_what_it_renders(tmp_path):
    run(str(ROOT / "deploy/render.sh"), tmp_path)
    rendered = sorted(tmp_path.rglob("*.yaml"))
    assert len(rendered) == 5
    for path in rendered:
        fresh, kept = (
            by_name(yaml.safe_load_all(each.read_text())) for each in (path, KUBERNETES / path.relative_to(tmp_path))
        )
        assert fresh == kept, "run deploy/render.sh"


def test_it_passes_lint_and_a_package_holds_the_dashboards(tmp_path, full):
    run("helm", "lint", "--strict", CHART)
    run("helm", "package", CHART, "--destination", tmp_path)
    assert templated(EVERY_OPTION, "prod", *tmp_path.iterdir()) == full


@pytest.mark.parametrize(
    ("value", "named"), [("colector.replicas=3", "colector"), ("grafana.dashboards={loki}", "dashboards")]
)
def test_a_wrong_value_is_refused(value, named):
    done = subprocess.run(["helm", "template", CHART, "--set", value], capture_output=True, text=True)
    assert done.returncode == 1
    assert named in done.stderr.partition("Error")[2]


def test_each_part_gets_its_values_and_the_files_that_it_names(full, settings, tmp_path):
    (tmp_path / "laggard.toml").write_text(full["ConfigMap", "prod-laggard"]["data"]["laggard.toml"])
    patched = {**EVERY_OPTION, "sidecar": EVERY_OPTION["sidecar"] | {"patch": "server"}}
    [patch] = templated(patched, "prod").values()
    pods = {
        name.removeprefix("prod-laggard-"): pod_of(each)
        for (_, name), each in full.items()
        if "template" in each.get("spec", {})
    }
    loaded = {}
    for name, pod in (pods | {"agent": pod_of(patch)}).items():
        container = pod.get("initContainers", pod["containers"])[-1]
        arguments = container.get("args", ["agent"])
        assert container["image"].startswith(f"registry.example.com/team/laggard-{arguments[0]}:")
        own = loaded[name] = settings(arguments[0], arguments, environment_of(container, SECRET), tmp_path)
        files = set()
        for mount in container["volumeMounts"]:
            if secret := named(pod["volumes"]).get(mount["name"], {}).get("secret"):
                held = [item["path"] for item in secret.get("items", ())] or ["tls.crt", "tls.key", "ca.crt"]
                files |= {f"{mount['mountPath']}/{each}" for each in held}
        assert {own.read_token_file, own.write_token_file, own.tls_cert, own.tls_key, own.tls_ca} - {""} == files
    evaluator, agent = loaded["evaluator"], loaded["agent"]
    assert (evaluator.slo, evaluator.histograms) == (["e2e p90 < 1s over 30d"], ["replica"])
    assert (loaded["collector"].cluster, evaluator.retention) == ("main", {"steps": 7})
    assert loaded["dashboard"].collector == "https://prod-laggard-evaluator:4318"
    assert agent.collector == "https://prod-laggard-collector.laggard.svc:4318"
    spool = named(pod_of(patch)["volumes"])["laggard-spool"]["emptyDir"]["sizeLimit"]
    assert (agent.spool_mb, in_bytes(spool) >= 2e12, "NVIDIA" in json.dumps(patch)) == (1e6, True, False)


def test_another_config_restarts_both_kinds_of_collector(full):
    other = templated(EVERY_OPTION | {"config": "judges = 2"}, "prod")
    assert {name for kind, name in full if full[kind, name] != other[kind, name]} == {
        f"prod-laggard{part}" for part in ("", "-collector", "-evaluator")
    }


def test_the_service_monitor_finds_only_the_evaluator_and_has_the_read_token(full):
    monitor = full["ServiceMonitor", "prod-laggard"]["spec"]
    wanted, [endpoint] = monitor["selector"]["matchLabels"].items(), monitor["endpoints"]
    services = [each for (kind, _), each in full.items() if kind == "Service"]
    [found] = [each for each in services if wanted <= each["metadata"].get("labels", {}).items()]
    assert found["metadata"]["name"] == endpoint["tlsConfig"]["serverName"] == "prod-laggard-evaluator"
    assert (named(found["spec"]["ports"])[endpoint["port"]]["port"], endpoint["scheme"]) == (4318, "https")
    assert endpoint["authorization"] == {"credentials": {"name": "tokens", "key": "read-token"}}


@pytest.mark.parametrize("source", ["prometheus", "clickhouse"])
def test_its_dashboards_are_those_generated_for_its_url(full, source):
    files, held = generate(EVERY_OPTION["dashboard"]["url"]), full["ConfigMap", f"prod-laggard-grafana-{source}"]
    expected = {
        f"laggard-{source}-{path.rpartition('/')[2]}": json.loads(text)
        for path, text in files.items()
        if path.startswith(f"{source}/dashboards/")
    }
    assert {name: json.loads(text) for name, text in held["data"].items()} == expected
    assert held["metadata"]["labels"] == {"grafana_dashboard": "1"}


def test_an_engines_own_chart_can_include_the_sidecar(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/laggard")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/mine.yaml").write_text(ENGINES_OWN)
    chart = {
        "apiVersion": "v2",
        "name": "mine",
        "version": "1.0.0",
        "dependencies": [{"name": "laggard", "version": "*"}],
    }
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart))
    [mine] = templated({"laggard": {"sidecar": {"only": True}}}, chart=tmp_path).values()
    [patch] = templated({"sidecar": {"patch": "server"}}).values()
    assert pod_of(mine) == pod_of(patch)
