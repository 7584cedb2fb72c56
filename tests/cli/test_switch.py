from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from laggard.cli.switch import ask_agent
from tests.support.fake_agent import FakeAgent


def test_a_heartbeat_that_comes_first_is_not_taken_for_the_answer():
    with closing(FakeAgent().listen()) as agent, ThreadPoolExecutor() as threads:
        stands = threads.submit(ask_agent, agent.path, False)
        agent.reply(True)
        agent.reply(False)
        assert stands.result() is False
