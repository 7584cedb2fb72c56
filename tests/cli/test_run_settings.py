"""What `laggard run` does with each of its settings."""

import json
import subprocess
import sys

import psutil
import pytest

from lab.process import LAGGARD, Laggard, clean_environment, free_port
from laggard.errors import LaggardError
from laggard.runtime.config.loading import load_settings
from tests.support.markers import SECRET
from tests.support.toy_engines import ToyEngine

SECRETS = {
    "LAGGARD_WRITE_TOKEN": f"write-{SECRET}",
    "LAGGARD_READ_TOKEN": f"read-{SECRET}",
    "LAGGARD_WEBHOOK": f"http://127.0.0.1:1/{SECRET}",
    "LAGGARD_WEBHOOK_SECRET": f"whsec_{SECRET * 3}",
    "LAGGARD_MISSPELLED_TOKEN": SECRET,
}
PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)), flush=True); input()"


def test_the_engine_and_each_part_get_only_the_secrets_that_they_need(tmp_path):
    ports = [str(each) for flag in ("--port", "--grpc-port", "--proxy-port") for each in (flag, free_port())]
    flags = ["--data", tmp_path, "--no-dashboard", "--upstream", "http://127.0.0.1:1", *ports]
    command = [*LAGGARD, "run", *flags, "--", sys.executable, "-c", PRINT_ENVIRONMENT]
    with subprocess.Popen(
        command, env=clean_environment(**SECRETS), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        of_engine = json.loads(run.stdout.readline())
        of_parts = {each.cmdline()[-1]: each.environ() for each in psutil.Process(run.pid).children()}
        run.stdin.write(b"\n")

    def secrets_of(part):
        return {name for name in SECRETS if "MISSPELLED" not in name and SECRET in of_parts[part][name]}

    assert SECRET not in str(of_engine)
    assert of_engine["LAGGARD_SOCKET"]
    assert secrets_of("proxy") == set()
    assert secrets_of("agent") == {"LAGGARD_WRITE_TOKEN", "LAGGARD_READ_TOKEN"}
    assert len(secrets_of("collector")) == 4


def test_the_engine_gets_no_secret_when_laggard_cannot_start():
    env = clean_environment(**SECRETS, LAGGARD_CLICKHOUSE=f"ftp://u:{SECRET}@h", OWN="kept")
    done = subprocess.run([*LAGGARD, "run", "--", "env"], env=env, capture_output=True, text=True)
    assert "runs without Laggard" in done.stderr
    assert "OWN=kept" in done.stdout
    assert SECRET not in done.stdout + done.stderr


def test_each_engine_keeps_its_own_labels_over_the_agents(tmp_path):
    log = tmp_path / "run.log"
    flags = ["--label", "version=b,team=x", "--label", "wrong", "--slo", "e2e p99 < 1s", "--gpu-hz", "999"]
    flags += ["--scrape", "http://127.0.0.1:1/metrics"]
    with Laggard(tmp_path, "up", "--label", "zone=up", "--label", "version=up") as up:
        up.wait_for_log("laggard: up.")
        with (
            ToyEngine(up, "plain", env={"LAGGARD_LABELS": "version=a"}) as plain,
            ToyEngine(up, "run", run=flags, env={"LAGGARD_LABELS": '{"team": "y", "pod": "p"}'}, log=log) as run,
            ToyEngine(up, "wrong", env={"LAGGARD_LABELS": "version"}) as wrong,
        ):
            for engine in (plain, run, wrong):
                engine.do("serve")
                engine.do("hang")
            up.wait_until(lambda: len(up.rows("requests")) == 3 and len({row["id"] for row in up.rows("running")}) >= 3)
            found = [{row["tenant"]: row["labels"] for row in up.rows(table)} for table in ("requests", "running")]
            assert "LAGGARD_LABELS has a part that is not NAME=VALUE" in str(up.rows("processes"))
    expected = {
        "plain": {"zone": "up", "version": "a"},
        "run": {"zone": "up", "version": "b", "team": "x", "pod": "p"},
        "wrong": {"zone": "up", "version": "up"},
    }
    assert found == [expected, expected]
    assert "a setting is left out: --label has a part" in log.read_text()
    assert "a setting is left out: --gpu-hz is 999" in log.read_text()
    assert "give them to the Laggard that already runs: scrape, slo\n" in log.read_text()


def test_the_labels_of_the_run_that_has_the_agent_stay_with_its_engine(tmp_path):
    script = "from laggard.sdk import Recorder; import time; Recorder().request('own').end(); time.sleep(600)"
    with Laggard(tmp_path, "run", engine=[sys.executable, "-c", script], env={"LAGGARD_LABELS": "version=x"}) as first:
        first.wait_until(lambda: first.client.is_up() and first.rows("requests"))
        with ToyEngine(first, "other", run=[]) as second:
            second.replica()
        assert [row["labels"] for row in first.rows("requests")] == [{"version": "x"}, {}]


@pytest.mark.parametrize(
    ("text", "labels"),
    [("version=1", {"version": "1"}), (" a=b=c , d=,", {"a": "b=c", "d": ""}), ('{"a": "b,c"}', {"a": "b,c"})],
)
def test_labels_are_pairs_or_json(monkeypatch, text, labels):
    monkeypatch.setenv("LAGGARD_LABELS", text)
    assert load_settings({}).labels == labels


@pytest.mark.parametrize(
    "text", ["a", "=b", "a=b,c", '{"a": 1}', "{", "7", "a=\udcff", ",".join(f"k{n}=v" for n in range(17))]
)
def test_wrong_labels_are_named_and_cost_run_only_themselves(monkeypatch, text):
    monkeypatch.setenv("LAGGARD_LABELS", text)
    with pytest.raises(LaggardError, match=r"^LAGGARD_LABELS "):
        load_settings({})
    said = []
    assert load_settings({"labels": ["zone=b"]}, passed_over=said.append).labels == {"zone": "b"}
    assert len(said) == 1


def test_a_wrong_objective_costs_run_only_itself_but_a_wrong_retention_is_not_replaced(monkeypatch):
    assert load_settings({"slo": ["fast", "e2e p99 < 1s"]}, passed_over=[].append).slo == ["e2e p99 < 1s"]
    monkeypatch.setenv("LAGGARD_RETENTION", "long")
    with pytest.raises(LaggardError, match="LAGGARD_RETENTION"):
        load_settings({}, passed_over=[].append)
