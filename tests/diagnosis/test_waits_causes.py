"""Waits of a request's own, admission, held output and uneven engines: a case and a silent case for each."""

from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose, story
from laggard.records.chunks import note_chunk_sizes
from laggard.records.latency import note_chunks
from laggard.records.rows import ADAPTER, GRAMMAR, KV_CACHE, OTHER, PAUSED, REMOTE_KV, Process, Records, Wait
from laggard.records.verdicts import charges_of, culprit_name
from laggard.reports.tail.advice import advice_for
from tests.diagnosis.test_causes import NOTICEABLE_MS, SPELL, STOPPED, burst, charges, pause, run, slowed
from tests.diagnosis.test_starvation import busy
from tests.reports.test_tail import report_of
from tests.support.engine_model import Engine, Job, host_samples, ns


class Deferring(Engine):
    """Passes over the job `held` during SPELL, and lets the others by."""

    def _schedule(self, t, waiting, running):
        held = [job for job in waiting if job.id == "held" and t < SPELL[1]]
        waiting[:] = [job for job in waiting if job not in held]
        planned = super()._schedule(t, waiting, running)
        waiting[:0] = held
        return planned


def deferred(kind, subject="", host=(), **engine):
    """The cache is over half full. Without a kind, the engine does not say why it waits."""
    jobs = [Job("holder", 3000, 6000, 900), Job("held", SPELL[0], 30, 10)]
    records = Deferring(jobs=jobs, cache=10_000, **{"rate": 4} | engine).run()
    records.host += host
    if kind:
        records.waits = [Wait("held", kind, ns(at), ns(at + 1000), subject=subject) for at in range(*SPELL, 1000)]
        for step in records.steps:
            step.deferred = int(ns(SPELL[0]) < step.start_ns < ns(SPELL[1]))
    return records


def adapters():
    records = deferred(ADAPTER, "rare", output=(200, 400), rate=0.7)
    for request in records.requests:
        request.adapter = {"holder": "common", "held": "rare"}.get(request.id, "")
    return records


def held_back(every, first=1, parser=False, **engine):
    """The job `held` gets its first chunk after `first` tokens, and then one for `every` more."""
    job = Job("held", 4500, 50, 200)
    records = run({"rate": 4, "jobs": [job], "settings": {"--tool-call-parser": "true"} if parser else {}} | engine)
    [request] = (each for each in records.requests if each.id == "held")
    sent = [*range(first, job.output, every), job.output]
    chunk_ns = [ns(job.tokens[count - 1] + 0.4) for count in sent]
    note_chunks(request, chunk_ns)
    note_chunk_sizes(
        request, chunk_ns, [b - a for a, b in zip([0, *sent], sent, strict=False)], list(map(ns, job.tokens))
    )
    request.stream_interval = 1 if parser else every
    return records


def blocked_front_end(recorded, **settings):
    """Tokens pile up for a second, and every stream then gets them in one chunk."""
    records = run({"blocks": [(5000, 6000)], "output": (200, 300), "rate": 5, "settings": settings})
    for request in records.requests:
        request.stream_interval = 1 if settings else 2
        if request.max_gap_ns > 9e8:
            request.max_gap_tokens = request.max_gap_steps = 100
    return records if recorded else replace(records, pauses=[])


def engines(*loads):
    """Data-parallel engines of one replica, each with one rank. One without a load gets no request."""
    whole = Records()
    for rank, load in enumerate(loads):
        settings = {"--data-parallel-size": str(rank + 1)}
        if load:
            steady = [Job(f"steady{at}", at, 50, 40) for at in range(0, 10_000, 300)]
            jobs = [replace(job, id=f"{job.id}-{rank}", tokens=[]) for job in [*load.get("jobs", []), *steady]]
            own = Engine(**load | {"rate": 1e-9, "jobs": jobs}).run()
            settings |= own.processes[0].settings
            whole.requests += [replace(each, replica="dp") for each in own.requests]
            whole.steps += [replace(each, replica="dp", scheduler=f"s{rank}") for each in own.steps]
            whole.ranks += [replace(each, replica="dp", scheduler=f"s{rank}", rank=rank) for each in own.ranks]
        whole.processes.append(Process(ns(0), "engine", "dp", pid=rank + 1, settings=settings))
    whole.requests.sort(key=lambda each: each.end_ns)
    for rows in (whole.steps, whole.ranks):
        rows.sort(key=lambda each: each.start_ns)
    return whole


# Cause: (what shows it, its subject or else its culprit, what looks like it and is not).
CASES = {
    "grammar_compile": (lambda: deferred(GRAMMAR, "5e1f"), "5e1f", lambda: deferred(OTHER, **slowed(3))),
    "lora_load": (adapters, "rare", lambda: deferred(REMOTE_KV)),
    "kv_transfer": (lambda: deferred(REMOTE_KV), "", lambda: deferred(None)),
    "engine_paused": (
        lambda: run(STOPPED, pauses=pause(PAUSED)),
        "",
        lambda: run(STOPPED, pauses=pause(PAUSED, at=-9000, length=8000)),
    ),
    "output_buffering": (lambda: held_back(50), "stream interval", lambda: blocked_front_end(recorded=True)),
}


def lost_ms(charge):
    return max(charge["ms"], charge.get("ttft_ms", 0), charge.get("gap_ms", 0))


def worst(records, cause):
    return max(charges(records, cause), key=lambda pair: lost_ms(pair[1]))


def most_ms(records, cause):
    return max((lost_ms(charge) for _, charge in charges(records, cause)), default=0)


def verdict_of(records, name="held"):
    return next(each for each in diagnose(records) if each.id == name)


def advice(records, cause):
    verdicts = list(diagnose(records))
    own = [(each, 1.0, charge) for each in verdicts for charge in charges_of(each) if charge["cause"] == cause]
    return advice_for(cause, records.processes, own)["advice"]


@pytest.mark.parametrize("cause", CASES)
def test_it_is_found_with_its_subject(cause):
    shows, subject, _ = CASES[cause]
    verdict, charge = worst(shows(), cause)
    assert lost_ms(charge) > 300
    assert (charge["basis"], charge.get("subject", "")) == ("measured", subject)
    assert subject in verdict["story"]


@pytest.mark.parametrize("cause", CASES)
def test_it_stays_silent(cause):
    assert most_ms(CASES[cause][2](), cause) < NOTICEABLE_MS


def test_a_request_is_to_blame_for_its_own_grammar_and_the_others_lose_nothing():
    records = deferred(GRAMMAR, "5e1f")
    [(verdict, charge)] = [pair for pair in charges(records, "grammar_compile") if pair[1]["ms"] > NOTICEABLE_MS]
    assert (verdict["id"], culprit_name(charge["culprits"][0])) == ("held", "held")
    assert "the grammar of this request" in verdict["story"]
    assert most_ms(records, "kv_full") == 0
    assert "5e1f" in advice(records, "grammar_compile")


@pytest.mark.parametrize(
    ("host", "cause", "culprit"),
    [
        ([], "grammar_compile", "held"),  # The GIL.
        (host_samples("worker0", SPELL, waiting=0.66, rival="engine"), "grammar_compile", "held"),
        (host_samples("worker0", SPELL, waiting=0.66) + busy("engine", 0, 0.9), "grammar_compile", "held"),
        (host_samples("worker0", SPELL, waiting=0.66, rival="gzip"), "noisy_neighbour", "gzip"),
        (host_samples("worker0", SPELL, waiting=0.66) + busy("engine", 0.9, 0), "host_stall", "worker0"),
    ],
)
def test_neighbours_whose_steps_were_slow_during_a_compile(host, cause, culprit):
    charge = charges_of(verdict_of(deferred(GRAMMAR, "5e1f", host, **slowed(3)), "holder"))[0]
    assert (charge["cause"], culprit_name(charge["culprits"][0])) == (cause, culprit)
    assert charge["ms"] == pytest.approx(2000, rel=0.15)


def test_a_cached_grammar_is_not_blamed_for_the_long_step_that_it_was_awaited_in():
    records = run({"rate": 4, "stops": [(4020, 800)], "jobs": [Job("held", 4000, 30, 10)], "held_back": (4000, 4021)})
    step = max(records.steps, key=lambda step: step.end_ns - step.start_ns)
    records.waits = [Wait("held", GRAMMAR, step.start_ns, step.end_ns)]
    assert step.end_ns - step.start_ns > 8e8
    assert most_ms(records, "grammar_compile") == 0


def test_only_a_request_with_another_adapter_held_the_slot():
    _, charge = worst(adapters(), "lora_load")
    assert [culprit_name(each) for each in charge["culprits"]] == ["holder"]
    assert "Raise --max-loras" in advice(adapters(), "lora_load")


def test_a_request_that_gave_up_during_a_pause_lost_its_time_to_it():
    records = run({"seconds": 2}, pauses=pause(PAUSED, at=5000, length=3000))
    marks = dict.fromkeys(("first_scheduled_ns", "first_token_ns", "last_token_ns", "frontend_done_ns", "max_gap_ns"))
    marks |= {"start_ns": ns(6000), "arrival_ns": ns(6000), "submitted_ns": ns(6000), "first_chunk_ns": None}
    records.requests.append(replace(records.requests[0], id="held", end_ns=ns(7500), outcome="cancelled", **marks))
    charge = charges_of(verdict_of(records))[0]
    assert (charge["cause"], charge["ms"]) == ("engine_paused", pytest.approx(1500, abs=1))


def blocked_head(stopped_by, seed=0):
    """The cache is under half full until the holder leaves."""
    jobs = [Job("holder", 3000, 7000, 300), Job("head", 4000, 14_000, 2), Job("held", 4100, 30, 10)]
    records = run({"cache": 20_000, "rate": 2, "jobs": jobs, "seed": seed})
    [head] = (each for each in records.requests if each.id == "head")
    for step in records.steps if stopped_by else ():
        if head.submitted_ns <= step.start_ns < head.first_scheduled_ns:
            step.deferred, step.stopped_by, step.blocked = 0, stopped_by, "head" * (stopped_by == KV_CACHE)
    return records


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("stopped_by", "basis"), [(KV_CACHE, "measured"), ("", "inferred")])
def test_a_blocked_head_and_the_holder_are_named(stopped_by, basis, seed):
    verdict = story.explain(verdict_of(blocked_head(stopped_by, seed)))
    charge = verdict["causes"][0]
    assert (charge["cause"], charge["basis"], charge["subject"]) == ("kv_full", basis, "head")
    assert culprit_name(charge["culprits"][0]) == "holder"
    assert "head was first in the queue and did not fit" in verdict["story"]


def test_what_the_scheduler_says_outranks_the_counts():
    assert most_ms(blocked_head(OTHER), "kv_full") == 0


@pytest.mark.parametrize("rate", [1e-9, 4])
def test_a_small_request_that_waits_beside_a_busy_cache_was_not_waiting_for_it(rate):
    assert verdict_of(deferred(None, rate=rate)).causes[0] == "unexplained"


def gap_parts(verdict):
    return {name: ms / verdict.max_gap_ms for name, ms in zip(verdict.causes, verdict.cause_gap_ms, strict=True)}


@pytest.mark.parametrize(("parser", "words"), [(False, "--stream-interval"), (True, "parser")])
def test_held_output_explains_the_gap_and_costs_nothing_at_the_end(parser, words):
    records = held_back(50, parser=parser)
    verdict = verdict_of(records)
    assert gap_parts(verdict)["output_buffering"] > 0.9
    assert verdict.cause_ms[verdict.causes.index("output_buffering")] == 0
    assert "held its output back, which delayed a later chunk by 4" in story.explain(verdict)["story"]
    assert words in advice(records, "output_buffering")


def test_a_parser_may_hold_the_first_token():
    verdict, charge = worst(held_back(1, first=60, parser=True), "output_buffering")
    assert charge["ttft_ms"] == pytest.approx(59 * 8.3, rel=0.1)
    assert "delayed its first token" in verdict["story"]


def test_a_stall_within_a_stream_interval_keeps_its_own_cause():
    records = held_back(20, stops=[(5100, 800)])
    records.pauses += pause("gc", at=5100)
    parts = gap_parts(verdict_of(records))
    assert parts["gc_pause"] > 0.75
    assert parts["output_buffering"] == pytest.approx(0.16, abs=0.05)


@pytest.mark.parametrize("settings", [{}, {"--tool-call-parser": "true"}])
def test_a_blocked_front_end_is_not_buffering_even_if_its_pause_was_lost(settings):
    assert most_ms(blocked_front_end(recorded=False, **settings), "output_buffering") < NOTICEABLE_MS


def test_the_tokens_of_one_speculative_step_were_not_held_back():
    records = run({"scale": 10, "rate": 2, "settings": {"--tool-call-parser": "true"}})
    for request in records.requests:
        request.stream_interval, request.drafted_tokens = 4, 100
        request.max_gap_tokens, request.max_gap_steps = 6, 1
    assert most_ms(records, "output_buffering") == 0


@pytest.mark.parametrize("other", [{"slots": 16}, None])
def test_it_queued_on_one_engine_while_another_had_room_or_was_idle(other):
    verdict, charge = worst(engines(other, {"slots": 16, "jobs": burst(60)}), "replica_imbalance")
    assert verdict["causes"][0] == charge
    [culprit] = charge["culprits"]
    assert (culprit["replica"], culprit["rank"], charge["subject"]) == ("dp", 1, "that of rank 1")


def test_a_much_shorter_queue_on_a_full_engine_is_uneven_routing_too():
    records = engines({"slots": 16, "jobs": burst(20, output=400)}, {"slots": 16, "jobs": burst(100)})
    verdict, charge = worst(records, "replica_imbalance")
    [queued] = (each for each in verdict["causes"] if each["cause"] == "queueing")
    assert charge["ms"] > queued["ms"] > 0


def test_half_of_what_a_lopsided_batch_costs_is_the_routers_doing():
    verdict, charge = worst(engines({"slots": 512}, {"slots": 512, "jobs": burst(300, 1, 200)}), "replica_imbalance")
    [shared] = (each for each in verdict["causes"] if each["cause"] == "batch_size")
    assert charge["ms"] == pytest.approx(shared["ms"], rel=0.2)


def test_engines_that_are_as_busy_or_stand_still_have_no_room():
    crowded = {"slots": 16, "jobs": burst(60)}
    assert most_ms(engines(crowded, crowded), "replica_imbalance") < NOTICEABLE_MS
    found = charges(engines({"slots": 16, "stops": [(3700, 5000)]}, crowded), "replica_imbalance")
    assert [verdict["id"] for verdict, _ in found if verdict["id"].startswith("burst")] == []


def test_advice_tells_a_starved_process_from_a_stopped_one():
    starved = advice(run(slowed(3), host=host_samples("worker0", SPELL, waiting=0.66)), "host_stall")
    stopped = advice(run(STOPPED, host=host_samples("worker0", (5000, 5800), state="T")), "host_stall")
    assert "waited for a CPU" in starved
    assert "stop" not in starved
    assert "debugger" in stopped
    assert "debugger" not in starved


def test_the_headline_tells_of_held_output_and_its_fix():
    summary = report_of(held_back(50))["summary"]
    assert "to output that the server held back" in summary
    assert "Fix: Lower --stream-interval" in summary
