"""Real vLLM and SGLang under `laggard run`. The tests of one engine share it, and each looks at its own requests."""

import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest

from lab.engine import Engine
from lab.process import LAGGARD, Laggard, eventually
from lab.sglang import AS_COMMAND, Sglang
from laggard.records.batches import expand
from laggard.records.latency import measure
from laggard.records.rows import Request, Step
from tests.engine.calls import call, post
from tests.engine.load import Load, behind_the_proxy, records_again
from tests.support import markers
from tests.support.markers import CONTROL, SECRET
from tests.support.rows import TOKEN_PHASES
from tests.support.upstream import Upstream, response

pytestmark = pytest.mark.timeout(900)

ENGINES = {
    "one_rank_eager": {"ranks": 1},
    "one_rank_compiled_async": {"ranks": 1, "compiled": True, "async_scheduling": True},
    "two_ranks_eager_async": {"ranks": 2, "async_scheduling": True},
    "two_ranks_compiled": {"ranks": 2, "compiled": True},
}
SGLANGS = {
    "sglang_one_rank": {"ranks": 1, "program": AS_COMMAND},
    "sglang_two_ranks": {"ranks": 2},
}
MARKED = [
    *(pytest.param(name, marks=pytest.mark.engine) for name in ENGINES),
    *(pytest.param(name, marks=pytest.mark.sglang) for name in SGLANGS),
]
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = {"prompt": f"Once upon a time, {SECRET} said"}
MESSAGES = {"messages": [{"role": "user", "content": f"Say {SECRET}."}]}


@pytest.fixture(scope="module", params=MARKED)
def engine(request, tmp_path_factory):
    if options := SGLANGS.get(request.param):
        start, flags = Sglang, ["--max-running-requests", "4", "--chunked-prefill-size", "64"]
    else:
        options = ENGINES[request.param]
        start, flags = Engine, ["--max-num-seqs", "4", "--max-num-batched-tokens", "64"]
    folder, env = tmp_path_factory.mktemp("engine"), {"LAGGARD_TRACE_SAMPLE": "1"}
    with Upstream() as receiver:
        receiver.replies(response(b""))
        own = ["--tenant-header", "X-Team", "--slo", f"e2e p99 < 1ms for 2s where tenant={CONTROL}"]
        own += ["--replica", CONTROL, "--webhook", f"{receiver.url}/?key={SECRET}"]
        with start(folder, flags=flags, laggard_flags=own, env=env, dashboard=True, proxy=True, **options) as running:
            running.options, running.webhooks, running.seen = options, receiver.requests, {}
            yield running
    assert "not understood" not in running.log


def rows_of(engine, tenant, count):
    def arrived():
        rows = [Request(**row) for row in engine.rows("requests") if row["tenant"] == tenant]
        return len(rows) >= count and rows

    eventually(arrived)
    time.sleep(1.5)  # A duplicate would come with the next batch.
    rows = arrived()
    assert len(rows) == count
    return {row.id: row for row in rows}


def is_sglang(engine):
    return isinstance(engine, Sglang)


def test_every_request_appears_once_with_the_apis_token_counts(engine):
    calls = [
        (TEXT, PROMPT),
        (TEXT, PROMPT | {"stream": True}),
        (TEXT, PROMPT | {"stream": True, "n": 2}),
        (TEXT, {"prompt": ["one two", "three four five"]}),
        (TEXT, {"prompt": list(range(100, 300)), "stream": True, "max_tokens": 70}),
        (TEXT, PROMPT | {"stream": True, "stop": ["e"], "max_tokens": 30, "temperature": 0}),
        (CHAT, MESSAGES),
        (CHAT, MESSAGES | {"stream": True}),
        (CHAT, MESSAGES | {"n": 2}),
    ] * 2
    with ThreadPoolExecutor(len(calls)) as pool:
        answers = list(pool.map(lambda each: call(engine, each[0], each[1] | {"user": "once"}), calls))

    rows = rows_of(engine, "once", len(calls))
    for (route, _), answer in zip(calls, answers, strict=True):
        # With n > 1, each of SGLang's chunks has the id of its own sequence.
        row = rows.get(answer.id) or next(each for each in rows.values() if answer.id in each.engine_ids)
        assert (row.outcome, row.route, row.model, row.http_status) == ("completed", route, engine.model, 200)
        assert row.prompt_tokens == answer.usage["prompt_tokens"]
        assert row.output_tokens == answer.usage["completion_tokens"]
        ms = measure(row)
        assert sum(ms[phase] for phase in TOKEN_PHASES) == pytest.approx(ms["e2e"])
        assert ms["prefill"] > 0
        assert 0 < ms["ttft"] <= ms["e2e"]
        assert ms["collective"] > 0 if engine.ranks == 2 else ms["collective"] == 0


def test_chunks_are_those_that_the_client_got(engine):
    for route, body in ((TEXT, PROMPT), (CHAT, MESSAGES)):
        answer = call(engine, route, body | {"stream": True, "user": route, "max_tokens": 70, "temperature": 0})
        [row] = rows_of(engine, route, 1).values()
        trace = engine.client.get("request", id=answer.id)["trace"]
        assert sum(trace["chunk_tokens"]) == 70
        assert len(trace["chunk_ms"]) == len(answer.chunk_ns) == sum(row.gap_counts) + 1


def test_steps_hold_each_requests_work_and_every_rank_has_times(engine):
    prompt = list(range(1000, 1150))
    call(engine, TEXT, {"prompt": prompt, "user": "steps", "max_tokens": 5})
    [row] = rows_of(engine, "steps", 1).values()
    [name] = row.engine_ids

    steps = list(expand(Step(**step) for step in engine.rows("steps")))
    mine = [(step, batch[name]) for step, batch in steps if name in batch]
    assert [work.prefill for _, work in mine if work.prefill] == [64, 64, 22]
    assert [work.context for _, work in mine if work.decode] == [150, 151, 152, 153]
    assert sum(name not in step.silent for step, _ in mine) == 5
    overlapping = any(after.start_ns < before.end_ns for (before, _), (after, _) in pairwise(mine))
    assert overlapping == engine.options.get("async_scheduling", is_sglang(engine))

    numbers = {step.step for step, _ in mine}
    ranks = [rank for rank in engine.rows("ranks") if rank["step"] in numbers]
    assert sorted((r["step"], r["rank"]) for r in ranks) == [
        (n, r) for n in sorted(numbers) for r in range(engine.ranks)
    ]
    assert all(0 <= rank["collective_ns"] < rank["step_ns"] for rank in ranks)
    # A model reduces after its embedding and twice in each layer, then gathers the logits.
    reductions = 1 + 2 * (4 if is_sglang(engine) else 6)
    assert {rank["collectives"] for rank in ranks} <= ({reductions, reductions + 1} if engine.ranks == 2 else {0})

    report = engine.client.get("report")
    assert [rank["rank"] for rank in report["ranks"] if rank["step_ms"]["p50"] > 0] == list(range(engine.ranks))
    processes = {"api", "engine", *(f"worker{rank}" for rank in range(is_sglang(engine), engine.ranks))}
    assert {sample["process"] for sample in engine.rows("host")} == processes


def test_abandoned_requests_are_running_and_then_cancelled(engine):
    long = PROMPT | {"max_tokens": 900, "user": "quitter"}
    streamed = call(engine, TEXT, long | {"stream": True}, hang_up_after=3)
    waiting = post(engine, TEXT, long | {"rid": "cmpl-whole"}, {"X-Request-Id": "whole"})
    eventually(
        lambda: "cmpl-whole" in [each["id"] for each in engine.client.get("slow", outcome="running")["requests"]]
    )
    waiting.close()

    rows = rows_of(engine, "quitter", 2)
    assert {id: row.outcome for id, row in rows.items()} == {streamed.id: "cancelled", "cmpl-whole": "cancelled"}
    ms = measure(rows[streamed.id])
    assert sum(ms[phase] or 0 for phase in TOKEN_PHASES) == pytest.approx(ms["e2e"])


def test_refused_requests_are_failed(engine):
    assert call(engine, TEXT, PROMPT | {"user": "wrong", "max_tokens": 10**6}).status == 400
    # SGLang serves any model's name, but not any adapter's.
    model, status = ("made-up:no-such-adapter", 400) if is_sglang(engine) else ("no-such-model", 404)
    assert call(engine, CHAT, MESSAGES | {"user": "wrong", "model": model, "stream": True}).status == status
    rows = rows_of(engine, "wrong", 2).values()
    assert sorted((row.outcome, row.http_status) for row in rows) == [("failed", 400), ("failed", status)]


def test_the_header_names_the_tenant_before_the_body(engine):
    parent = "00-532e4a629dc6f1449e7db16b710ad7a9-00f067aa0ba902b7-01"
    headers = {"x-team": "<b>ops</b>", "traceparent": parent, "Authorization": f"Bearer {SECRET}"}
    call(engine, TEXT, PROMPT | {"user": "someone"}, headers)
    [row] = rows_of(engine, "<b>ops</b>", 1).values()
    assert (row.trace_id, row.parent_span_id) == tuple(parent.split("-")[1:3])


def test_beam_search_is_one_request(engine):
    if is_sglang(engine):
        pytest.skip("this asks for it in vLLM's way")
    beams = call(engine, TEXT, PROMPT | {"user": "beams", "use_beam_search": True, "n": 2, "max_tokens": 3})
    assert rows_of(engine, "beams", 1)[beams.id].prompt_tokens == beams.usage["prompt_tokens"]


def test_a_call_to_the_responses_api_is_one_request(engine):
    answer = call(engine, "/v1/responses", {"input": "Hello", "user": "responses", "max_output_tokens": 5})
    row = rows_of(engine, "responses", 1)[answer.id]
    assert (row.outcome, row.output_tokens) == ("completed", answer.usage["output_tokens"])


def test_every_request_gets_one_verdict_that_adds_up(engine):
    ids = sorted(row["id"] for row in engine.rows("requests"))
    verdicts = eventually(lambda: len(rows := engine.rows("verdicts")) >= len(ids) and rows)
    assert sorted(verdict["id"] for verdict in verdicts) == ids
    assert all(v["own_ms"] + sum(v["cause_ms"]) == pytest.approx(v["latency_ms"], abs=0.02) for v in verdicts)
    # The first test sent 18 calls at once to an engine with 4 slots. With a cold cache, compiling takes longer still.
    causes = [[name for name in v["causes"] if name != "jit_compile"] for v in verdicts if v["tenant"] == "once"]
    assert ["queueing"] in [each[:1] for each in causes]


def test_nothing_is_dropped(engine):
    assert engine.client.get("report")["dropped"] == {}


def test_recording_switches_off_and_on_without_a_restart(engine):
    def switch(state):
        subprocess.run([*LAGGARD, "recording", state, "--data", engine.data], check=True)
        time.sleep(1)

    switch("off")
    steps = len(engine.rows("steps"))
    assert call(engine, TEXT, PROMPT | {"user": "switched"}).status == 200
    time.sleep(2)
    assert len(engine.rows("steps")) == steps
    switch("on")
    answer = call(engine, TEXT, PROMPT | {"user": "switched"})
    assert measure(rows_of(engine, "switched", 1)[answer.id])["prefill"] > 0


def test_the_engine_serves_on_while_the_agent_is_frozen_or_dead(engine):
    agent = engine.part("agent")
    agent.suspend()
    assert call(engine, TEXT, PROMPT | {"user": "unheard", "stream": True}).usage["completion_tokens"] == 8
    time.sleep(0.5)
    agent.send_signal(signal.SIGKILL)
    answer = call(engine, TEXT, PROMPT | {"user": "buffered", "stream": True})

    assert rows_of(engine, "buffered", 1)[answer.id].output_tokens == 8
    report = engine.client.get("report")
    assert report["dropped"]["recorder"] >= 8
    assert any("dropped in the engine" in line for line in report["not_visible"])


PARTS = ("agent", "collector", "dashboard")


def test_freezing_or_killing_a_part_fails_no_request(engine):
    with Load(engine) as load:
        for name in (*PARTS, "run"):
            part = engine.part(name) if name in PARTS else psutil.Process(engine.process.pid)
            part.suspend()
            try:
                load.goes_on()
                if name == "collector":
                    engine.seen["spool"] = eventually(lambda: spooled(engine))
            finally:
                part.resume()
        load.goes_on()
        records_again(engine, engine, "thawed")
        for name in PARTS:
            engine.part(name).kill()
            load.goes_on()
    records_again(engine, engine, "restarted")
    eventually(lambda: engine.part("dashboard"))


def spooled(engine):
    spool = markers.files(engine.data / "spool")
    return spool if markers.places_with(TEXT, spool=spool) else None


def test_the_proxy_finishes_and_records_its_streams_when_it_is_told_to_stop(engine):
    proxy, body = engine.part("proxy"), PROMPT | {"user": "drained", "stream": True, "max_tokens": 30}
    streams = [post(behind_the_proxy(engine), TEXT, body).getresponse() for _ in range(3)]
    proxy.terminate()
    for stream in streams:
        with stream:
            assert stream.read().endswith(b"data: [DONE]\n\n")
    eventually(lambda: all("proxy" in row.sources for row in rows_of(engine, "drained", 3).values()))  # The join.
    assert {(row.outcome, row.output_tokens) for row in rows_of(engine, "drained", 3).values()} == {("completed", 30)}
    eventually(lambda: engine.part("proxy") not in (None, proxy))


def test_killing_run_fails_no_request_and_nothing_has_kept_a_prompt_or_a_key(engine, tmp_path):
    """It comes last, and ends the engine: the store can be searched whole only when it is closed."""
    parts, everything = list(map(engine.part, PARTS)), psutil.Process(engine.process.pid).children(recursive=True)
    try:
        with Load(engine) as load:
            # Refusals are quick however slow the engine is, and an alert needs enough requests.
            refused = PROMPT | {"user": CONTROL, "max_tokens": 10**6}
            eventually(lambda: call(behind_the_proxy(engine), TEXT, refused).status == 400 and engine.webhooks)
            with urllib.request.urlopen(f"{engine.url}/metrics") as page:
                metrics = page.read()
            engine.process.kill()
            eventually(lambda: all(not part.is_running() or part.status() == "zombie" for part in parts))
            load.goes_on()
        with Laggard(tmp_path, "up", "--data", str(engine.data)) as up:
            records_again(engine, up, "adopted")
            subprocess.run([*LAGGARD, "export", tmp_path / "export", "--collector", up.url], check=True)
    finally:
        for process in everything:
            with suppress(psutil.Error):
                process.kill()
    kept = engine.seen | {
        "store": markers.tables(engine.data / "store"),
        "data": markers.files(engine.data),
        "export": markers.files(tmp_path / "export"),
        "log": {"run": engine.log.encode(), "up": up.log.encode()},
        "webhook": {n: asked.body for n, asked in enumerate(engine.webhooks)},
        "metrics": {"page": metrics},
    }
    assert markers.kinds_of(markers.places_with(CONTROL, **kept)) == kept.keys()
    assert markers.places_with(SECRET, **kept) == set()
