"""Reads the deployment files, by hand and with their own tools."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
COMPOSE, KUBERNETES = ROOT / "deploy/compose", ROOT / "deploy/kubernetes"
CHART = ROOT / "deploy/helm/laggard"
PARTS = ("agent", "collector", "dashboard")
DOWNWARD = {
    "metadata.name": "vllm-7d9f-x2",
    "metadata.namespace": "chat",
    "spec.nodeName": "gpu-node-3",
    "metadata.labels['app.kubernetes.io/version']": "v41",
}
EVERY_OPTION = {
    "image": {"registry": "registry.example.com/team", "pullSecrets": ["pull"]},
    "secretName": "tokens",
    "tlsSecretName": "tls",
    "config": 'cluster = "main"\nretention.steps = 7\n',
    "evaluator": {"objectives": ["e2e p90 < 1s over 30d"], "histograms": ["replica"], "storageClassName": "ssd"},
    "dashboard": {"url": "https://laggard.example.com/"},
    "nodeSelector": {"pool": "tools"},
    "tolerations": [{"key": "tools", "operator": "Exists"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "grafana": {"dashboards": ["prometheus", "clickhouse"]},
    "sidecar": {"gpus": False, "group": 7, "spoolMb": 1_000_000},
}
_UNITS = {"Mi": 2**20, "Gi": 2**30}


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH; docs/deploy/README.md says how to install it")


def run(name, *arguments, **options):
    done = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def instructions(part):
    text = (ROOT / part / "Dockerfile").read_text().replace("\\\n", " ")
    return [tuple(line.split(None, 1)) for line in text.splitlines() if line and not line.startswith("#")]


def documents(name):
    return list(yaml.safe_load_all((KUBERNETES / name).read_text()))


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def named(items):
    return {item["name"]: item for item in items}


def by_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


def kustomized(folder):
    return by_name(yaml.safe_load_all(run("kustomize", "build", folder)))


def templated(values, release="laggard", chart=CHART):
    arguments = ["template", release, chart, "--namespace=laggard", "--values=-"]
    return by_name(yaml.safe_load_all(run("helm", *arguments, input=yaml.safe_dump(values))))


def composed(folder):
    return json.loads(run("docker-compose", "--file", folder / "compose.yaml", "config", "--format", "json"))


def in_bytes(quantity):
    return int(quantity[:-2]) * _UNITS[quantity[-2:]]


def environment_of(container, secret=None):
    """As a kubelet makes it. `$(NAME)` sees only the variables listed before it."""
    environment = {}
    for variable in container.get("env", []):
        [(kind, source)] = variable.get("valueFrom", {"value": variable.get("value")}).items()
        if kind == "value":
            value = re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], source)
        elif kind == "fieldRef":
            value = DOWNWARD[source["fieldPath"]]
        elif kind == "resourceFieldRef":
            group, resource = source["resource"].split(".")
            value = str(in_bytes(container["resources"][group][resource]) // in_bytes(source["divisor"]))
        elif source.get("optional") and source["key"] not in secret:
            continue
        else:
            value = secret[source["key"]]
        environment[variable["name"]] = value
    return environment
