"""Timelines on a clock that the test moves. Times are milliseconds."""

import pytest

from laggard.agent.clock import Clock
from laggard.agent.join import Join
from laggard.agent.source import Source
from laggard.agent.traces import TracePicker
from laggard.records import wire
from laggard.records.batches import Work, compress, expand
from laggard.records.latency import measure
from laggard.records.rows import Process, Request, Step
from laggard.sources.join.merge import Seen, merge
from tests.support.rows import MS, NOW, TOKEN_PHASES

OPENED = wire.Opened(1, "cmpl-1", 0, "", "/v1/completions", "acme", 30, ["seq"], 1 * MS)


class Timeline:
    def __init__(self):
        self.now_ms, self.wall_offset = 100, NOW
        self.clock = Clock(lambda: self.now_ms * MS, lambda: self.now_ms * MS + self.wall_offset)
        self.join = Join(self.clock, TracePicker(1, 1000), {"zone": "b"})
        self.api, self.engine = self.source("api", model="m"), self.source("engine")

    def source(self, name, **facts):
        source = Source(Process(0, "", "replica"))
        self.join.take(source, wire.Hello(1, {"process": name, **facts}))
        return source

    def step(self, number, *, joins=(), full=False, silent=(), finished=(), preempted=()):
        """Step n runs from 10n to 10n + 9."""
        start, previous = number * 10 * MS, (number - 1) * 10 * MS if number > 1 else None
        times = previous, start, start, start + 9 * MS, start + 9 * MS
        members = full or number == 1, [(name, 0, 1, 0) for name in joins], finished, silent, preempted, finished
        self.join.take(self.engine, wire.Stepped("s", number, *times, *members, 1, 0, 0.5))

    def end(self, at_ms=45, chunks=(31, 41), opened=OPENED, offset=0):
        sent = wire.Chunks(1, offset, [ms * MS for ms in chunks], [1] * len(chunks))
        done = {"output_tokens": 2, "frontend_done_ns": (at_ms - 5) * MS}
        self.join.take(self.api, wire.Ended(opened, sent, at_ms * MS, "completed", **done))

    def rows_after(self, ms):
        self.now_ms += ms
        self.join.settle()
        return self.join.records.requests


@pytest.fixture
def line():
    return Timeline()


def serve(line):
    line.step(1, joins=["seq"], silent=["seq"])
    line.step(2)
    line.step(3)
    line.step(4, finished=["seq"])


def test_a_request_waits_for_steps_that_arrive_after_it(line):
    workers = [line.source(f"worker{rank}", gpu=f"GPU-{rank}") for rank in (0, 1)]
    line.step(1, joins=["seq"], silent=["seq"])
    for step in (1, 2, 3):
        for rank, worker in enumerate(workers):
            line.join.take(worker, wire.RankStepped("s", step, rank, 0, 1, 1, (1 + 2 * rank) * MS, 2, 1))
    line.end()
    assert line.rows_after(2000) == []
    line.step(2)
    line.step(3)
    line.step(4, finished=["seq"])

    [row] = line.rows_after(600)
    ms = measure(row)
    assert [ms[phase] for phase in TOKEN_PHASES] == [2, 9, 19, 10, 5]
    assert (ms["ttft"], ms["max_gap"], ms["collective"], row.start_ns) == (31, 10, 6, NOW)
    assert (row.model, row.replica, row.gpus, row.labels) == ("m", "replica", ["GPU-0", "GPU-1"], {"zone": "b"})
    assert line.join.records.traces[0].chunk_ns == [NOW + 31 * MS, NOW + 41 * MS]


def test_a_call_that_does_not_stream_is_timed_at_the_scheduler(line):
    serve(line)
    line.end(chunks=())
    ms = measure(*line.rows_after(600))
    assert (ms["ttft"], ms["max_gap"], ms["collective"]) == (29, 10, None)
    assert not line.join.records.traces[0].streamed


def test_marks_that_a_lost_step_might_hold_stay_null(line):
    line.step(1)
    line.step(3, joins=["seq"], full=True)
    line.step(4, finished=["seq"])
    line.end()
    ms = measure(*line.rows_after(600))
    assert [ms[phase] for phase in TOKEN_PHASES] == [2, None, None, None, 5]
    assert (ms["ttft"], ms["e2e"]) == (31, 45)


def test_a_hole_before_a_request_began_costs_it_nothing(line):
    line.step(7, joins=["seq"], full=True)
    line.step(8, finished=["seq"])
    line.end(at_ms=90, chunks=(80,), opened=OPENED._replace(start_ns=65 * MS, submitted_ns=66 * MS))
    assert measure(*line.rows_after(600))["queue"] == 4


def test_a_silent_scheduler_delays_a_row_but_does_not_lose_it(line):
    line.step(1, joins=["seq"])
    line.end()
    assert line.rows_after(4000) == []
    ms = measure(*line.rows_after(1100))
    assert (ms["prefill"], ms["decode"]) == (9, None)


def test_lost_chunks_give_no_false_gap(line):
    serve(line)
    line.end(offset=64)
    [row] = line.rows_after(600)
    assert (row.max_gap_ns, row.gap_bins) == (None, [])


def test_an_open_request_is_running_and_fails_with_its_process(line):
    line.join.take(line.api, OPENED)
    line.step(1, joins=["seq"])
    line.rows_after(600)
    count, [running] = line.join.running(700 * MS)
    assert (count, running.outcome, measure(running)["decode"]) == (1, "running", 681)
    line.join.closed(line.api)
    assert [(row.outcome, row.finish_reason) for row in line.rows_after(6000)] == [("failed", "engine exited")]
    assert line.join.running(0) == (0, [])


def test_a_step_of_the_wall_clock_changes_no_duration(line):
    line.join.take(line.api, OPENED)
    serve(line)
    line.wall_offset -= 3600 * 10**9
    line.clock.adjust()
    line.end()
    [row] = line.rows_after(600)
    assert (measure(row)["e2e"], measure(row)["queue"], row.start_ns) == (45, 9, NOW - 3600 * 10**9)


def test_sequences_that_nobody_claims_are_forgotten(line):
    line.join.take(line.api, OPENED)
    line.step(1, joins=["seq", "orphan"])
    line.rows_after(61_000)
    line.join.forget_unclaimed()
    assert list(line.join._replicas["replica"].by_id) == ["seq"]


@pytest.mark.parametrize(("with_ends", "still_running"), [(False, 1), (True, 0)])
def test_only_a_lost_end_puts_open_requests_in_doubt(line, with_ends, still_running):
    line.join.take(line.api, OPENED)
    line.join.take(line.api, wire.Dropped(1, with_ends))
    assert line.join.running(0)[0] == still_running


def test_an_embedding_has_no_first_token_and_no_decode(line):
    serve(line)
    line.join.take(line.api, wire.Ended(OPENED, wire.Chunks(1, 0, (), ()), 45 * MS, "completed", output_tokens=0))
    ms = measure(*line.rows_after(600))
    assert (ms["prefill"], ms["decode"], ms["ttft"], ms["max_gap"]) == (29, None, None, None)


def test_a_heartbeat_does_not_pass_a_request_that_the_join_holds(line):
    line.end(at_ms=45)
    assert line.rows_after(100) == []
    assert line.join.progress(150 * MS) == (NOW + 45 * MS, None)
    assert len(line.rows_after(1000)) == 1
    assert line.join.progress(150 * MS) == (NOW + 150 * MS, None)


def test_a_heartbeat_says_when_the_oldest_call_began_that_a_proxy_forwards(line):
    proxy = line.source("proxy")
    line.join.take(line.api, OPENED)
    assert line.join.progress(90 * MS) == (NOW + 90 * MS, NOW + 90 * MS)
    for key, start_ms in enumerate((70, 20)):
        line.join.take(proxy, OPENED._replace(key=key, start_ns=start_ms * MS))
    assert line.join.progress(90 * MS) == (NOW + 90 * MS, NOW + 20 * MS)


def test_a_running_row_says_what_it_asks_of_sampling(line):
    line.join.take(line.api, OPENED._replace(adapter="a", n=8, sampling=["logprobs"], logprobs=20, stream_interval=5))
    _, [row] = line.join.running(line.now_ms * MS)
    assert (row.adapter, row.n, row.sampling, row.logprobs, row.stream_interval) == ("a", 8, ["logprobs"], 20, 5)


def speculate(line, chunks):
    """A prefill and three steps with 4 drafts each give 7 tokens. `chunks` are tokens by time."""
    for number, joins in enumerate([[("seq", 30, 0, 0)], [("seq", 0, 5, 30)], [], [], []], 1):
        gone, drafts = ["seq"] * (number == 5), {"drafted": 4, "accepted": 1} if 1 < number < 5 else {}
        times = None, number * 10 * MS, None, None, (number * 10 + 9) * MS
        step = wire.Stepped("s", number, *times, number == 1, joins, gone, (), (), gone, 1, 0, 0.5, **drafts)
        line.join.take(line.engine, step)
    sent = wire.Chunks(1, 0, [ms * MS for ms in chunks], list(chunks.values()))
    line.join.take(line.api, wire.Ended(OPENED, sent, 55 * MS, "completed", output_tokens=7))
    [row] = line.rows_after(1000)
    return row


def test_drafts_are_counted_and_a_speculative_chunk_is_one_step(line):
    row = speculate(line, {20: 1, 30: 2, 41: 2, 50: 2})
    assert (row.drafted_tokens, row.accepted_tokens) == (12, 3)
    assert (row.first_chunk_tokens, row.first_chunk_steps, row.max_gap_tokens, row.max_gap_steps) == (1, 1, 2, 1)
    contexts = [batch["seq"].context for _, batch in expand(line.join.records.steps) if batch]
    assert contexts == [0, 30, 32, 34]


def test_output_that_was_held_back_shows_on_the_row(line):
    row = speculate(line, {30: 3, 50: 4})
    assert (row.first_chunk_tokens, row.first_chunk_steps, row.max_gap_tokens, row.max_gap_steps) == (3, 2, 4, 2)


@pytest.mark.parametrize(("gap_end_ms", "tokens"), [(51, 4), (31, None)])
def test_a_gap_keeps_its_tokens_only_if_the_client_saw_the_same_gap(line, gap_end_ms, tokens):
    row = speculate(line, {30: 3, 50: 4})
    gap = {"max_gap_ns": 20 * MS, "max_gap_end_ns": NOW + gap_end_ms * MS}
    client = Request(row.id, row.start_ns, row.end_ns, observer="client", sources=["proxy"], **gap)
    assert merge([Seen(row), Seen(client)]).request.max_gap_tokens == tokens


def test_shares_of_accepted_drafts_add_up_and_survive_an_export():
    def steps():
        return [Step(n, n, n + 1, drafted=40, accepted=3) for n in range(1, 202)]

    listed = steps()
    next(compress([(listed[0], {"a": Work(0, 5, 0)})]))
    batches = [batch for _, batch in expand(listed)]
    assert batches[-1]["a"].context == pytest.approx(200 * 1.3, abs=2)
    assert list(compress(zip(steps(), batches, strict=True))) == listed
