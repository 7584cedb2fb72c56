import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from lab.process import LAGGARD, Laggard, clean_environment, free_port
from laggard.errors import LaggardError
from laggard.runtime.access import answers_to, check_part
from laggard.runtime.client import Client
from laggard.runtime.config.settings import Settings
from tests.support.credentials import READ, WRITE

EVERYWHERE = "0.0.0.0"


@pytest.mark.parametrize(
    ("part", "values", "cause"),
    [
        ("collector", {}, "a write token .* and a read token .*--allow-anonymous"),
        ("collector", {"write_token": WRITE}, "give it a read token"),
        ("collector", {"read_token": READ}, "give it a write token"),
        ("collector", {"write_token": f"{WRITE}\n{READ}", "read_token": READ, "allow_anonymous": True}, "are equal"),
        ("collector", {"write_token": " ", "allow_anonymous": True}, "is empty"),
        ("dashboard", {"write_token": WRITE}, "give it a read token"),
        ("proxy", {"write_token": WRITE, "read_token": READ}, "only its upstream"),
    ],
)
@pytest.mark.parametrize("host", [EVERYWHERE, "::", "", "gpu-7"])
def test_no_part_is_opened_unguarded(part, values, cause, host):
    with pytest.raises(LaggardError, match=cause):
        check_part(part, Settings(host=host, **values))
    check_part(part, Settings(host=host, allow_anonymous=True))


@pytest.mark.parametrize("command", ["collector", "dashboard", "dashboard results.json", "proxy", "up", "demo"])
def test_each_command_refuses_in_one_line(command):
    ports = {f"LAGGARD_{name}PORT": str(free_port()) for name in ("", "GRPC_", "DASHBOARD_", "PROXY_")}
    arguments = [*LAGGARD, *command.split(), "--host", EVERYWHERE]
    done = subprocess.run(arguments, env=clean_environment(**ports), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "--allow-anonymous" in done.stderr.splitlines()[-1]


def test_the_engine_runs_whatever_is_refused(tmp_path):
    with Laggard(tmp_path, "run", "--host", EVERYWHERE, engine=[sys.executable, "-c", "exit(7)"]) as run:
        assert run.process.wait(60) == 7
    assert "the collector could not start: --host 0.0.0.0 opens" in run.log


def test_loopback_answers_only_to_its_own_names():
    own = ["localhost", "LOCALHOST:1", "127.0.0.1:4318", "[::1]:4318", "tail.example:443"]
    others = ["", "other.example", "localhost.example", "127.0.0.1.example", "a@localhost", "localhost/a", "[::1"]
    assert [name for name in own + others if answers_to(Settings(), name, "https://tail.example")] == own


def test_a_guarded_host_works_from_the_engine_to_the_report(tmp_path, credentials, cli):
    """The parts are given no authority, and the tokens come one from a file and one from the environment."""
    page = Path(__file__).parents[3] / "docs/ways-in/recorder.md"
    [example] = re.findall(r"(?s)```python\n(.*?)```", page.read_text())
    script = f"{example}\nimport time; time.sleep(600)"
    flags = ["--host", EVERYWHERE, *credentials.flags("read_token_file", "tls_cert", "tls_key")]
    options = {"engine": [sys.executable, "-c", script], "env": {"LAGGARD_WRITE_TOKEN": WRITE}}
    with Laggard(tmp_path / "run", "run", *flags, **options) as run:
        url, reader = f"https://127.0.0.1:{run.port}", credentials.flags("read_token_file", "tls_ca")
        client = Client(url, settings=Settings(**credentials.settings()))
        run.wait_until(lambda: client.is_up() and client.get("health")["tables"]["requests"]["rows"])
        assert cli("report", url, *reader, "--json").json()["requests"] > 0
        assert f"ok collector  at {url}" in cli("doctor", "--collector", url, *reader).out
        assert cli("export", tmp_path / "out", "--collector", url, *reader).code == 0
        writer = credentials.flags("write_token_file", "tls_ca")
        imported = cli("import", tmp_path / "out", "--collector", url, *writer)
        assert imported.code == 0, imported.err
        assert "there already" in imported.out, imported.err
        denied = cli("report", url, *writer)
        assert denied.code == 2
        assert "--read-token-file" in denied.err

        scrape = urllib.request.Request(f"{url}/metrics", headers={"Authorization": f"Bearer {READ}", "Host": "gpu-7"})
        with urllib.request.urlopen(scrape, context=credentials.trusting()) as response:
            page = response.read().decode()
        lines = [" ".join(each.cmdline()) for each in psutil.Process(run.process.pid).children(recursive=True)]
    stored = [path.read_bytes().decode("latin-1") for path in run.data.rglob("*") if path.is_file()]
    assert "laggard_rows_received" in page
    assert not [text[:200] for text in (page, run.log, denied.err, *lines, *stored) if WRITE in text or READ in text]
