"""Which processes are taken for one engine, whatever the order in which they connect."""

from itertools import permutations

import pytest

from laggard.agent.clock import Clock
from laggard.agent.join import Join
from laggard.agent.replicas import Replicas
from laggard.agent.source import Source
from laggard.agent.traces import TracePicker
from laggard.records import wire
from laggard.records.rows import Process


class Agent:
    def __init__(self, replica=""):
        self.join = Join(Clock(), TracePicker(0, 0), {}, names=Replicas(replica, "host"))

    def connect(self, path, process="engine", origin=None, **facts):
        """`path` names the process's ancestors and then itself, as in `shell/server/worker`."""
        lineage = path.split("/")[::-1]
        source = Source(Process(0, "", "host"))
        source.facts = {"process": process, "origin": {"lineage": lineage, "family": lineage[0], **(origin or {})}}
        self.tell(source, **facts)
        return source

    def tell(self, source, **facts):
        source.facts |= facts
        self.join.take(source, wire.Hello(1, source.facts))

    def serve(self, source):
        self.join.take(source, wire.Opened(1, "r", 0, "", "", "", 1, (), None))


def names(*sources):
    return [source.process.replica for source in sources]


@pytest.mark.parametrize(
    "paths",
    [
        ("sh/a", "sh/a/a0", "sh/a/a1", "sh/b", "sh/b/b0", "sh/b/b1"),
        ("sh/ta/a", "sh/ta/a0", "sh/ta/a1", "sh/tb/b", "sh/tb/b0", "sh/tb/b1"),
    ],
    ids=["children", "under a launcher"],
)
def test_workers_go_with_their_nearest_relatives_in_any_order(paths):
    processes = list(zip(paths, ("engine", "worker0", "worker1") * 2, strict=True))
    for order in permutations(processes):
        agent = Agent()
        sources = {path: agent.connect(path, process) for path, process in order}
        found = names(*map(sources.get, paths))
        assert found == [found[0]] * 3 + [found[3]] * 3, order
        assert {found[0], found[3]} == {"host", "host/2"}, order


def test_unrelated_processes_with_different_jobs_are_one_engine():
    agent = Agent()
    sources = [agent.connect(name, name) for name in ("api0", "api1", "scheduler", "worker0")]
    agent.serve(sources[0])
    agent.serve(sources[1])
    assert set(names(*sources)) == {"host"}


def test_workers_that_all_have_the_default_name_are_one_engine_once_they_have_ranks():
    agent = Agent()
    sources = [agent.connect(f"torchrun/{rank}") for rank in range(3)]
    for rank, source in enumerate(sources):
        agent.tell(source, rank=rank)
    agent.serve(sources[0])
    assert set(names(*sources)) == {"host"}


def test_data_parallel_schedulers_are_one_engine_but_two_first_schedulers_are_not():
    agent = Agent()
    sources = [agent.connect(f"ray/{name}", scheduler=index) for name, index in (("a", 0), ("b", 1), ("c", 0))]
    assert names(*sources) == ["host", "host", "host/2"]


def test_what_two_runs_start_is_never_one_engine():
    agent = Agent("of-the-agent")
    one, other = agent.connect("a", "api", {"run": "1"}), agent.connect("b", "worker0", {"run": "2"})
    assert names(one, other) == ["host", "host/2"]


def test_the_agents_name_goes_to_its_first_engine():
    agent = Agent("pod")
    assert names(agent.connect("a"), agent.connect("b"), agent.connect("c", replica="pod")) == ["pod/3", "pod/2", "pod"]


def test_an_older_recorders_processes_stay_one_engine():
    agent = Agent()
    assert names(*(agent.connect("", "api", {"lineage": []}) for _ in range(2))) == ["host", "host"]


def test_a_worker_that_outlives_its_server_does_not_keep_the_name_from_the_next():
    agent = Agent()
    server, _ = agent.connect("sh/old"), agent.connect("sh/old/stuck", "worker0")
    agent.join.closed(server)
    assert names(agent.connect("sh/new/fresh", "worker0"), agent.connect("sh/new")) == ["host", "host"]


def test_remembered_names_hold_although_the_jobs_would_fit_together():
    agent = Agent()
    worker, server = (
        agent.connect("sh/b/w", "worker0", {"named": "host/2"}),
        agent.connect("sh/a", origin={"named": "host"}),
    )
    assert names(server, worker) == ["host", "host/2"]
