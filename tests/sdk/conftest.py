import pytest

from laggard.sdk import Recorder
from tests.support.fake_agent import FakeAgent


@pytest.fixture
def agent():
    fake = FakeAgent()
    yield fake
    fake.close()


@pytest.fixture
def recorder(agent):
    """What production swallows fails the test."""
    recorder = Recorder(socket=agent.listen().path, model="m")
    yield recorder
    recorder.close()
    assert recorder._channel.last_error is None
