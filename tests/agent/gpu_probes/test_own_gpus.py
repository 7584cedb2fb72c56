"""An agent that sees a whole node, and reports only its engines' GPUs."""

import pytest

from laggard.agent.devices import KEEP_S, MAX_CLAIMS, NONE_KNOWN, SOME_UNKNOWN, Claims, Devices
from laggard.records.rows import GpuEvent, GpuSample, Process, Records
from laggard.runtime.config.settings import Settings
from tests.agent.gpu_probes.remote import Remote
from tests.nvml.standin import Mig, StandIn

HOST_PIDS, POD_PIDS = "pid:[4026531836]", "pid:[4026532901]"


class Sidecar(Remote):
    processes = ()

    def drain(self):
        return self._ask(("drain", (self.processes,)))

    def reported(self, count=1):
        """The GPUs among the next samples, once `count` of them have had many turns."""
        self.samples.clear()
        self.until(lambda: sum([s.uuid for s in self.samples].count(u) > 10 for u in self._uuids()) >= count)
        return self._uuids()

    def _uuids(self):
        return {sample.uuid for sample in self.samples}


@pytest.fixture
def node(tmp_path):
    return StandIn(tmp_path / "nvml", gpus=4)


@pytest.fixture
def sidecar(node, tmp_path):
    started = []

    def start(*processes, pids=POD_PIDS, environ=None):
        proc = tmp_path / "proc"
        for folder in ("self/ns", "57"):
            (proc / folder).mkdir(parents=True)
        (proc / "self/ns/pid").symlink_to(pids)
        if environ:
            (proc / "57/environ").write_text("\0".join(f"{name}={value}" for name, value in environ.items()))
        started.append(remote := Sidecar(node.env, settings=Settings(own_gpus=True, gpu_hz=100), proc=proc))
        remote.start()
        remote.until(remote.not_visible)
        remote.processes = processes
        return remote

    yield start
    assert [remote.close() for remote in started] == [0] * len(started)


def worker(rank=0, **facts):
    return Process(0, f"worker{rank}", pid=57 + rank, rank=rank, device="cuda:0", **facts)


def test_only_the_ranks_gpus_are_reported_and_a_neighbours_trouble_is_not(node, sidecar):
    agent = sidecar(worker(0, gpu=node.uuids[1]), worker(1, gpu=node.uuids[3]))
    assert agent.reported(2) == {node.uuids[1], node.uuids[3]}
    node.set(0, xid=79)
    node.set(2, lost=True)
    node.set(3, xid=48)
    agent.until(lambda: agent.events)
    agent.reported(2)
    assert ([(event.uuid, event.code) for event in agent.events], agent.not_visible()) == ([(node.uuids[3], 48)], [])


def test_a_gpu_is_still_reported_when_its_process_has_died(node, sidecar):
    agent = sidecar()
    agent.gpu_of(worker(gpu=node.uuids[1]))  # It came and went between two heartbeats.
    assert agent.reported() == {node.uuids[1]}
    node.set(1, xid=79)  # Only now is the agent sure to listen.
    assert agent.until(lambda: agent.events)[0].code == 79


def test_a_mig_slice_brings_its_physical_gpu(node, sidecar):
    node.set(2, mig=[Mig("MIG-aaaa"), Mig("MIG-bbbb")])
    assert sidecar(worker(gpu="GPU-bbbb")).reported() == {node.uuids[2]}


@pytest.mark.parametrize(
    ("environ", "indices"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": "{1},{2}", "CUDA_VISIBLE_DEVICES": "0,1"}, (1, 2)),
        ({"NVIDIA_VISIBLE_DEVICES": "{1},{2}", "CUDA_VISIBLE_DEVICES": "{2}"}, (2,)),
    ],
)
def test_a_process_that_names_no_gpu_has_those_in_its_environment(node, sidecar, environ, indices):
    agent = sidecar(worker(), environ={name: value.format(*node.uuids) for name, value in environ.items()})
    assert agent.reported(len(indices)) == {node.uuids[index] for index in indices}


def test_the_drivers_process_list_counts_among_the_hosts_pids(node, sidecar):
    node.set(3, pids=[57])
    agent = sidecar(worker(), pids=HOST_PIDS)
    assert (agent.reported(), agent.gpu_of(worker())) == ({node.uuids[3]}, node.uuids[3])


@pytest.mark.parametrize("environ", [None, {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "0"}])
def test_in_a_pod_an_index_or_a_pid_proves_nothing_and_the_agent_says_so(node, sidecar, environ):
    node.set(3, pids=[57])  # Another pod's process, by its number on the host.
    agent = sidecar(worker(), worker(1, gpu=node.uuids[0]), environ=environ)
    assert (agent.reported(), agent.gpu_of(worker())) == ({node.uuids[0]}, "")
    assert agent.not_visible() == [SOME_UNKNOWN.format("worker0")]


def test_a_neighbours_gpu_is_read_seldom(node, watch):
    monitor = watch(node, hz=100, wanted={node.uuids[0]}.__contains__)
    monitor.until(lambda: sum(sample.index == 1 for sample in monitor.samples) >= 8)
    times = [sample.t_ns for sample in monitor.samples if sample.index == 1]
    assert times[-1] - times[0] >= (len(times) - 2) * 0.05e9  # The child's UNWANTED_EVERY_S.


def test_a_played_back_recording_owns_nothing(node, sidecar):
    agent = sidecar(worker(gpu=node.uuids[0], recording="a run"))
    assert (agent.drain(), agent.not_visible()) == (([], []), [NONE_KNOWN])


@pytest.mark.parametrize(("own_gpus", "kept"), [(True, ["GPU-a"]), (False, ["GPU-a", "GPU-b"])])
def test_scraped_readings_are_kept_by_the_same_rule(own_gpus, kept):
    devices = Devices(Settings(own_gpus=own_gpus, gpu_hz=0), "node", int)
    devices.drain([worker(gpu="GPU-a")])
    uuids = ("GPU-a", "GPU-b")
    records = Records(gpus=[GpuSample(1, uuid) for uuid in uuids], gpu_events=[GpuEvent(1, u, "xid") for u in uuids])
    devices.drop_others(records)
    assert [row.uuid for row in records.gpus] == [row.uuid for row in records.gpu_events] == kept


def test_an_error_during_start_up_is_reported_late_and_the_last_tenants_never():
    claims, before, during = Claims(), GpuEvent(5, "GPU-a", "xid"), GpuEvent(15, "GPU-a", "xid")
    assert claims.own_events([before, during]) == []
    claims.claim("GPU-a", since_ns=10)
    assert (claims.own_events([]), claims.own_events([])) == ([during], [])


def test_a_claim_lapses_unless_renewed_and_their_number_is_bounded():
    now_s = 0
    claims = Claims(lambda: now_s)
    for number in range(MAX_CLAIMS + 9):
        claims.claim(f"GPU-{number}", 0)
    assert len(claims.uuids) == MAX_CLAIMS
    now_s = KEEP_S - 1
    claims.claim("GPU-1", 0)
    now_s = KEEP_S
    claims.claim("GPU-new", 0)
    assert claims.uuids == {"GPU-1", "GPU-new"}
