from dataclasses import asdict
from types import SimpleNamespace

import pytest

from lab.process import free_port
from laggard.cli.doctor import _shipping
from laggard.records.rows import AgentStatus
from laggard.records.summary import TimeRange
from laggard.reports.health import behind
from laggard.store.queries.progress import Progress
from tests.support.rows import NOW
from tests.support.upstream import Upstream, response


@pytest.mark.parametrize("gpus", [0, 1])
def test_cuda_timing_is_ok_only_where_there_is_a_gpu(cli, monkeypatch, tmp_path, gpus):
    found = [SimpleNamespace(name="A GPU", uuid="GPU-1")] * gpus
    monkeypatch.setattr("laggard.agent.gpu_probes.survey", lambda _: (found, []))
    findings = cli("doctor", "--json", "--data", tmp_path, "--port", free_port()).json()["findings"]
    assert [each["ok"] for each in findings if each["part"] == "cuda"] == [bool(gpus), False]


def test_an_older_collector_is_one_finding_that_says_to_upgrade_it(cli, tmp_path):
    agent = {"t_ns": NOW, "agent": "a", "host": "a", "age_s": 1}
    health = {"store": "s", "tables": {"requests": {"rows": 0}}, "agents": [agent], "processes": [], "dropped": []}
    with Upstream() as collector:
        collector.replies(response(health | {"evaluator": "e"}))  # It serves as the answer on alerts too.
        findings = cli("doctor", "--json", "--data", tmp_path, "--collector", collector.url).json()["findings"]
    [finding] = [each for each in findings if each["part"] == "collector"]
    assert not finding["ok"]
    assert finding["detail"].endswith("upgrade the collector")


@pytest.mark.parametrize(
    ("age_s", "stopping", "silent_s", "ok", "words"),
    [
        (1, False, None, True, "agent a last reported 1 s ago"),
        (300, True, None, True, "agent a stopped in good order 5 min ago"),
        (300, False, 1, False, "the agent a is 5 min behind"),
        (300, False, 300, False, "agent a last reported 5 min ago; check that it runs"),
    ],
)
def test_an_agent_that_is_behind_is_told_from_one_that_is_silent_or_stopped(age_s, stopping, silent_s, ok, words):
    agent = asdict(AgentStatus(NOW, "a", host="a", stopping=stopping, host_ns=NOW)) | {"age_s": age_s}
    progress = [] if silent_s is None else [Progress("agent", NOW, "a", "a", silent_s)]
    [finding] = _shipping(agent, behind(progress, TimeRange(), NOW + age_s * 10**9))
    assert (finding.ok, finding.detail[: len(words)]) == (ok, words)
