import asyncio
import gc
import json
import os
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import laggard.sdk
from lab.process import eventually
from laggard.records import wire
from laggard.sdk import Recorder, channel
from laggard.sdk.encoding import line_of
from laggard.sdk.steps import Scheduler


def test_the_public_names():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    recorder = Recorder()
    assert laggard.sdk.__all__ == ["Rank", "Recorder", "Request", "Scheduler", "Step"]
    assert public(recorder) == {
        *("close", "dropped", "on", "rank", "request", "step", "watch_loop"),
        *("crashed", "describe", "failed", "not_visible", "scheduler", "waited"),
    }
    assert public(recorder.scheduler()) == {"begin", "name", "queued"}
    assert public(recorder.rank(0)) == {
        *("collective", "step"),
        *("add_collective", "begin", "compiling", "end", "idle", "sample_collective", "stop_timing_collectives"),
    }
    assert public(recorder.step({})) == {
        *("emitted", "end", "finished", "kv_usage", "number", "preempted", "running", "waiting"),
        *("drop", "executed_ns", "scheduled_ns", "silent"),
        *("accepted", "blocked", "deferred", "drafted", "end_ns", "stopped_by"),
    }
    assert public(recorder.request("r")) == {
        *("chunk", "end", "link", "phase", "id", "model", "route", "tenant", "prompt_tokens", "output_tokens"),
        *("cached_tokens", "max_tokens", "request_bytes", "http_status", "finish_reason", "traceparent"),
        *("adapter", "leg", "logprobs", "n", "sampling", "stream_interval"),
    }


def test_it_imports_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import laggard.sdk; from laggard.engines.vllm import frontend, worker; "
        "print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'laggard'}\n"


def test_without_a_socket_it_does_nothing():
    threads, callbacks = set(threading.enumerate()), list(gc.callbacks)
    recorder = Recorder()
    with recorder.request("r") as request, recorder.step({"r": 1}) as step, recorder.rank(0, device="cuda").step(1):
        request.chunk()
    assert not recorder.on
    assert recorder.dropped == 0
    assert step.number == 1
    assert set(threading.enumerate()) <= threads
    assert gc.callbacks == callbacks


@pytest.mark.parametrize(("error", "outcome"), [(ValueError, "failed"), (asyncio.CancelledError, "cancelled")])
def test_an_exception_passes_through_and_sets_the_outcome(recorder, agent, error, outcome):
    with pytest.raises(error), recorder.request("r"):
        raise error
    assert agent.of(wire.Ended)[0].outcome == outcome


def test_a_long_stream_is_sent_in_small_parts(recorder, agent):
    with recorder.request("r", prompt_tokens=np.int64(7)) as request:
        for _ in range(150):
            request.chunk(2)
    request.end("failed")
    [ended] = agent.of(wire.Ended)
    assert [(part.offset, len(part.chunk_ns)) for part in [*agent.of(wire.Chunks), ended.chunks]] == [
        *((0, 64), (64, 64), (128, 22))
    ]
    assert (ended.outcome, ended.output_tokens, ended.opened.prompt_tokens) == ("completed", 300, 7)


def test_labels_are_bounded_and_valid(recorder, agent):
    recorder.request("x" * 10_000 + "tail", tenant="a\ud800b").end()
    opened = agent.of(wire.Ended)[0].opened
    assert (len(opened.id), opened.id[-4:], opened.tenant) == (256, "tail", "a?b")


@pytest.mark.parametrize("tokens", [7, np.int64(7)])
def test_lines_say_the_same_with_and_without_the_engines_msgspec(monkeypatch, tokens):
    opened = wire.Opened(1, 'a"\n…', 2**62, "m", "/v1", "", tokens, ("e",), None)
    pairs = [wire.pair(opened), ("step", (0.25, True, [("r", 1)]))]
    with_it = line_of(pairs)
    monkeypatch.delitem(sys.modules, "msgspec.json")
    assert with_it.count(b"\n") == 1
    assert json.loads(with_it) == json.loads(line_of(pairs))


def test_a_burst_is_sent_before_it_fills_the_queue(agent, monkeypatch):
    monkeypatch.setattr(channel, "FLUSH_S", 10**6)
    recorder = Recorder(socket=agent.listen().path)
    agent.of(wire.Hello)
    for _ in range(channel.CROWDED + 1):
        recorder.waited("r", "grammar", 0)
    assert agent.of(wire.Waited)
    recorder.close()


def test_misuse_is_counted_and_never_raised(agent):
    recorder = Recorder(socket=agent.listen().path)
    with recorder.request("r") as request:
        request.phase("no such phase")
        request.chunk("one")
    recorder.step(None).end()
    with recorder.step({"r": 1}) as step:
        step.kv_usage = np.float64("nan")
    recorder.watch_loop()
    recorder.close()
    assert len(agent.of(wire.Ended)) == 1
    assert sum(event.events for event in agent.of(wire.Dropped, 2)) == 5


def test_a_request_whose_end_cannot_be_recorded_does_not_seem_to_run_on(agent):
    recorder = Recorder(socket=agent.listen().path)
    request = recorder.request("r")
    agent.of(wire.Opened)
    request.sampling = 7
    request.end()
    recorder.close()
    assert agent.of(wire.Dropped) == [wire.Dropped(1, with_ends=True)]


class Collecting:
    on, _queue = True, ()

    def __init__(self):
        self.events = []

    def put_pair(self, pair, limit):
        self.events.append(wire.EVENTS[pair[0]](*pair[1]))
        return True


@given(
    st.lists(st.dictionaries(st.sampled_from("abcde"), st.tuples(st.integers(1, 2), st.booleans())), max_size=12),
    st.data(),
)
def test_a_steps_changes_give_back_its_members(batches, data):
    log, members = Scheduler(Collecting()), {}
    for batch in batches:
        work = {name: (name, n * prefill, n * (not prefill), None) for name, (n, prefill) in batch.items()}
        tokens, prefilling = {name: n for name, (n, _) in batch.items()}, [name for name in batch if batch[name][1]]
        guess = data.draw(st.sets(st.sampled_from("abcdef")))
        log.begin(tokens, lambda name, _, work=work: work[name], 0, also=prefilling, gone=guess).end()
        step = log._channel.events.pop()
        members = {name: join for name, join in members.items() if name not in step.leaves}
        members |= {join[0]: join for join in step.joins}
        assert members == work


def test_a_dropped_step_is_counted_and_the_next_lists_everyone(recorder, agent):
    recorder.step({"r": 1}).end()
    recorder.step({"r": 1, "new": 1}).drop()
    recorder.step({"r": 1, "new": 1}).end()
    assert [(step.step, len(step.joins)) for step in agent.of(wire.Stepped, 2)] == [(1, 1), (3, 2)]
    assert recorder.dropped == 1


def test_only_numbers_and_switches_are_recorded_as_settings(recorder, agent):
    recorder.describe(settings={"--seats": 4, "--eager": True, "--api-key": "secret", "--unset": None}, group=1)
    recorder.close()
    facts = eventually(lambda: [hello.facts for hello in agent.of(wire.Hello) if "settings" in hello.facts])[-1]
    assert facts["settings"] == {"--seats": "4", "--eager": "true"}
    assert facts["scheduler"] == 1


def test_a_plugins_wrong_arguments_are_counted_and_never_raise():
    recorder = Recorder()
    recorder.describe(settings=7)
    recorder.describe(group="first")
    recorder.failed("not an exception")
    recorder.rank(0).add_collective(None)
    assert recorder.dropped == 4


def test_a_steady_batch_is_described_once(recorder, agent):
    for _ in range(3):
        recorder.step({f"r{n}": 1 for n in range(256)}).end()
    assert [(step.full, len(step.joins)) for step in agent.of(wire.Stepped, 3)] == [(True, 256), (False, 0), (False, 0)]


@pytest.mark.parametrize("agent_is", ["absent", "frozen"])
def test_without_a_working_agent_memory_is_bounded_and_drops_are_counted(agent, agent_is, capfd):
    recorder = Recorder(socket=agent.listen(reading=False).path if agent_is == "frozen" else agent.path)
    for number in range(20_000):
        recorder.request(str(number)).end()
        recorder.step({"r": 1}).end()
    assert len(recorder._channel._queue) <= channel.MAX_EVENTS
    assert recorder.dropped > 40_000
    eventually(lambda: "is not taking records" in capfd.readouterr().err)
    recorder.close()


def test_a_late_agent_gets_what_was_kept_and_the_count_of_the_rest(agent):
    recorder = Recorder(socket=agent.path)
    for number in range(10_000):
        recorder.request(str(number)).end()
    agent.listen()
    dropped = agent.of(wire.Dropped)[0]
    assert dropped.with_ends
    assert dropped.events >= 10_000 - channel.MAX_EVENTS
    ended = agent.of(wire.Ended, 10_000 - recorder._channel._ends_dropped)
    assert len(ended) + sum(each.events for each in agent.of(wire.Dropped)) >= 10_000
    assert len(ended) <= channel.MAX_EVENTS
    recorder.close()


def test_requests_that_never_end_are_bounded_and_only_the_last_word_on_each_is_sent(agent):
    recorder = Recorder(socket=agent.path)
    recorder._gc.stop()
    recorder.request("ended").end()
    recorder.request("linked").link("sequence")
    for number in range(10_000):
        recorder.request(str(number))
    agent.listen()
    opened = agent.of(wire.Opened, channel.MAX_DETAIL - 1)
    assert [list(each.engine_ids) for each in opened if not each.id.isdigit()] == [["sequence"]]
    assert len(opened) + recorder.dropped == 10_001
    recorder.close()


def test_what_a_dying_agent_had_not_acknowledged_counts_as_dropped(agent):
    recorder = Recorder(socket=agent.listen().path)
    recorder._gc.stop()
    requests = [recorder.request(str(number)) for number in range(5)]
    agent.of(wire.Opened, 5)
    for request in requests:
        request.end()
    agent.of(wire.Ended, 5)
    agent.reply(True, safe=4)
    agent.connections[0].shutdown(socket.SHUT_RDWR)
    assert agent.of(wire.Dropped) == [wire.Dropped(6)]
    recorder.close()


def test_the_agent_switches_recording_off_and_on(recorder, agent):
    recorder.step({"a": 1}).end()
    agent.reply(False)
    eventually(lambda: not recorder.on)
    recorder.request("unseen").end()
    recorder.step({"a": 1}).end()
    agent.reply(True)
    eventually(lambda: recorder.on)
    recorder.request("seen").end()
    recorder.step({"a": 1}).end()
    assert [(step.step, step.full) for step in agent.of(wire.Stepped, 2)] == [(1, True), (3, True)]
    assert [ended.opened.id for ended in agent.of(wire.Ended)] == ["seen"]


def test_a_forked_child_records_on_its_own_connection(recorder, agent):
    recorder.request("parent").end()
    if (pid := os.fork()) == 0:
        recorder.request("child").end()
        recorder.close()
        os._exit(0)
    os.waitpid(pid, 0)
    assert sorted(ended.opened.id for ended in agent.of(wire.Ended, 2)) == ["child", "parent"]
    assert len(agent.connections) == 2


def test_pauses_are_recorded(recorder, agent):
    async def block_the_loop():
        recorder.watch_loop()
        await asyncio.sleep(0.02)
        time.sleep(0.1)
        await asyncio.sleep(0.05)

    asyncio.run(block_the_loop())
    heap = [[] for _ in range(300_000)]
    gc.collect()
    del heap
    assert eventually(lambda: [pause for pause in agent.of(wire.Paused) if pause.kind == "gc"])
    assert max(p.end_ns - p.start_ns for p in agent.of(wire.Paused) if p.kind == "loop_lag") >= 80_000_000


@pytest.mark.parametrize(
    ("given", "sent"), [(10**30, 2**31), (-1, None), (True, 1), (np.int64(8), 8), ("8", None), (float("nan"), None)]
)
def test_what_a_client_asks_of_sampling_cannot_cost_the_row(agent, given, sent):
    recorder = Recorder(socket=agent.listen().path)
    with recorder.request("r") as request:
        request.n = request.logprobs = request.stream_interval = given
        request.sampling = None
    recorder.close()
    opened = agent.of(wire.Ended, 1)[0].opened
    assert (opened.n, opened.logprobs, opened.stream_interval) == (sent, sent, sent)
