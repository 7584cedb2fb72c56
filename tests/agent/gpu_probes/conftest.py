import pytest

from tests.agent.gpu_probes.remote import Remote
from tests.nvml.standin import StandIn


@pytest.fixture
def gpus(tmp_path):
    return StandIn(tmp_path / "nvml")


@pytest.fixture
def watch():
    """Starts a monitor on a stand-in. Its process must exit cleanly, even with a call still hanging."""
    remotes = []

    def start(standin, *, started=True, **options):
        remotes.append(Remote(standin.env, **{"hz": 50, "hung_after_s": 60} | options))
        if started:
            remotes[-1].start()
        return remotes[-1]

    yield start
    assert [remote.close() for remote in remotes] == [0] * len(remotes)
