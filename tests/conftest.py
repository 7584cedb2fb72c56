import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from lab.process import Laggard
from laggard.cli import main
from laggard.diagnosis.failures import Failures
from tests.support.stores import CLUSTER, SERVER, fresh_store, http_front

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Files with few tests are the slow ones, and go late. Quick folders end the run, so that no worker waits."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path.parent.name in ("proxy", "sdk", "sources"), -counts[item.path]))


@pytest.fixture(scope="session")
def shared():
    """Recordings and public data that lie beside some checkouts."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "recordings").is_dir():
        pytest.skip("needs the outside data in ../shared")
    return folder


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("LAGGARD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def no_cause_fails(monkeypatch):
    """In use such an error is only logged and counted."""

    def add(_failures, _name, error):
        raise error

    monkeypatch.setattr(Failures, "add", add)


@pytest.fixture
def causes_may_fail(no_cause_fails, monkeypatch, add=Failures.add):
    monkeypatch.setattr(Failures, "add", add)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture(scope="session")
def front_url(tmp_path_factory):
    with http_front(tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture(scope="session")
def server_url(request):
    return SERVER or request.getfixturevalue("front_url")


@pytest.fixture(scope="module")
def database(request):
    """A store that a module's tests share: embedded, unless the environment names a server or a cluster."""
    with fresh_store(request, "http" if SERVER or CLUSTER else "embedded") as database:
        yield database


@pytest.fixture
def up(tmp_path):
    """A collector and an agent of this test's own."""
    with Laggard(tmp_path / "up") as laggard:
        laggard.wait_for_log("laggard: up.")
        yield laggard
