"""The causes that show in what steps cost: a case and a silent case for each, and their limits."""

import re
from dataclasses import dataclass, field, replace

import pytest

from laggard.diagnosis import EngineHistory, diagnose, story
from laggard.records.rows import TABLES, Records
from laggard.records.verdicts import culprit_name
from laggard.runtime.units import utc
from tests.diagnosis.test_causes import NOTICEABLE_MS, STOPPED, burst, charges, pause, run, totals
from tests.support.engine_model import Engine, Job, host_samples, ns

COSTLY = {"sampling": ["random", "penalties", "logprobs"], "logprobs": 20, "n": 1}


@dataclass
class Featured(Engine):
    """`extra_ms` is what the jobs and the work of a step add to it."""

    extra_ms: object = lambda _jobs, _works: 0
    asks: dict = field(default_factory=dict)  # Fields of the rows whose ids begin with each key.

    def _schedule(self, t, waiting, running):
        self._batch, evicted = super()._schedule(t, waiting, running)
        return self._batch, evicted

    def _execute(self, number, t, works):
        return super()._execute(number, t, works) + self.extra_ms([job.id for job in self._batch], works)

    def _request(self, job):
        asked = next((fields for start, fields in self.asks.items() if job.id.startswith(start)), {})
        return replace(super()._request(job), **asked)


def sampled(ms_a_member=4, **engine):
    """One request switches a path on for the whole batch."""

    def extra_ms(ids, _works):
        return ms_a_member * len(ids) * ("costly" in ids)

    engine = {"rate": 8, "seconds": 16, "jobs": [Job("costly", 4000, 20, 100)], "asks": {"costly": COSTLY}} | engine
    return Featured(extra_ms=extra_ms, **engine).run()


def with_graphs(largest, jobs, **engine):
    def extra_ms(_ids, works):
        return 25 * (sum(work.prefill + work.decode for work in works) > largest)

    settings = {"--max-cudagraph-capture-size": str(largest)} if engine.pop("is_said", True) else {}
    return Featured(extra_ms=extra_ms, rate=4, jobs=jobs, settings=settings, **engine).run()


def speculated(accepted_share):
    """Each step checks 4 drafts of a request."""
    records = Engine(rate=8).run()
    for number, request in enumerate(records.requests):
        request.drafted_tokens = 4 * (request.output_tokens - 1)
        request.accepted_tokens = round(request.drafted_tokens * accepted_share(number))
        request.output_tokens += request.accepted_tokens
    return records


def slowed_down(factor=3, until=99_000, seconds=24, rate=6, **engine):
    return Engine(seconds, rate, slow=[(6000, until, factor, None)], **engine).run()


CASES = {
    "sampling_cost": (sampled, "costly", lambda: sampled(0, slow=[(3000, 7000, 2, None)])),
    "cuda_graph_miss": (
        lambda: with_graphs(32, burst(40, 1, 100)),
        "50 tokens",
        lambda: with_graphs(32, [Job("long", 4000, 20_000, 5)]),
    ),
    "speculation_miss": (
        lambda: speculated(lambda number: 0.05 if 40 <= number < 60 else 0.7),
        "r",
        lambda: speculated(lambda number: 0.2 + number % 8 / 10),
    ),
    "slow_steps": (slowed_down, "3.0 times slower since", lambda: slowed_down(2)),
}


def worst(records, cause):
    return max(charges(records, cause), key=lambda pair: pair[1]["ms"])


@pytest.mark.parametrize("cause", CASES)
def test_it_is_found(cause):
    shows, named, _ = CASES[cause]
    verdict, charge = worst(shows(), cause)
    assert verdict["causes"][0] == charge
    assert charge["ms"] > 100
    assert (charge.get("subject") or culprit_name(charge["culprits"][0])).startswith(named)
    assert named in verdict["story"]


@pytest.mark.parametrize("cause", CASES)
def test_it_stays_silent(cause):
    assert max((charge["ms"] for _, charge in charges(CASES[cause][2](), cause)), default=0) < NOTICEABLE_MS


def test_a_requests_own_options_are_its_own_work():
    [verdict] = (each for each in diagnose(sampled()) if each.id == "costly")
    assert "sampling_cost" not in verdict.causes
    assert verdict.own_ms > 0.9 * verdict.latency_ms


def test_of_two_that_pay_by_the_sequence_each_loses_the_others_part():
    jobs = [Job("costly1", 4000, 20, 100), Job("costly2", 4000, 20, 100), Job("costly3", 12_000, 20, 100)]

    def extra_ms(ids, _works):
        return 20 * sum(name.startswith("costly") for name in ids)

    records = Featured(seconds=18, rate=4, jobs=jobs, extra_ms=extra_ms, asks={"costly": COSTLY}).run()
    [charge] = (charge for verdict, charge in charges(records, "sampling_cost") if verdict["id"] == "costly1")
    assert (charge["culprits"][0]["request"], charge["ms"]) == ("costly2", pytest.approx(2000, rel=0.1))


def test_an_option_that_all_ask_for_is_part_of_the_work():
    ms = totals(Featured(rate=8, extra_ms=lambda ids, _: 2 * len(ids), asks={"": COSTLY}).run())
    assert not ms["sampling_cost"]
    assert ms["unexplained"] < 0.02 * ms.total()


def test_a_prefill_without_a_graph_is_a_prefill_stall():
    ms = totals(with_graphs(32, []))
    assert ms["unexplained"] < 0.02 * ms.total()
    assert ms["prefill_stall"] > 3 * totals(Engine(rate=4).run())["prefill_stall"]


@pytest.mark.parametrize(
    ("asks", "prompt", "names"),
    [
        ({"new": COSTLY}, 50, ["new0", "worker0"]),
        ({}, 1500, ["new0", "worker0"]),
        ({}, 50, ["worker0"]),
        ({"new": COSTLY, "r10": COSTLY}, 50, ["worker0"]),
    ],
    ids=["a new option", "a new size", "nothing new", "an option seen before"],
)
def test_a_compile_names_the_newcomer_that_needed_it(asks, prompt, names):
    records = Featured(**STOPPED, jobs=[Job("new0", 4985, prompt, 20)], asks=asks).run()
    records.pauses = pause("compile", "worker0")
    _, charge = worst(records, "jit_compile")
    assert [each.get("request") or each["process"] for each in charge["culprits"]] == names


def test_a_speculation_miss_gets_the_steps_that_usual_acceptance_would_have_spared():
    verdict, charge = worst(CASES["speculation_miss"][0](), "speculation_miss")
    assert charge["ms"] / verdict["latency_ms"] == pytest.approx(1 - 1.2 / 3.8, abs=0.05)


def test_when_a_whole_engines_acceptance_falls_a_request_that_met_part_of_it_loses_too():
    records = speculated(lambda number: 0.45 if number == 50 else 0.7)
    assert not charges(records, "speculation_miss")
    for step in records.steps:
        step.drafted, step.accepted = 12, 0 if step.start_ns > records.requests[50].start_ns else 8
    [(verdict, charge)] = charges(records, "speculation_miss")
    assert verdict["id"] == records.requests[50].id
    assert "request" not in charge["culprits"][0]


def test_a_slowdown_says_since_when_and_is_not_the_cost_of_larger_batches():
    records = slowed_down()
    verdict, charge = worst(records, "slow_steps")
    assert re.search(
        rf"steps have been 3\.0 times slower since {utc(ns(6000)):%Y-%m-%d %H:%M}:2[56] UTC", verdict["story"]
    )
    assert (charge["basis"], charge["ms"] / verdict["latency_ms"]) == ("inferred", pytest.approx(2 / 3, abs=0.03))


def test_a_slowdown_too_mild_to_name_is_not_learned_either():
    mild, sound = totals(slowed_down(2)), totals(slowed_down(1))
    assert mild["own"] == pytest.approx(sound["own"], rel=0.15)
    assert mild["unexplained"] > 0.3 * mild.total()


def test_a_wait_for_a_step_that_options_lengthened_is_theirs():
    verdicts = diagnose(sampled(15, rate=3, jobs=[Job("costly", 4000, 20, 60)]))
    assert max(dict(zip(v.causes, v.cause_ms, strict=True)).get("queueing", 0) for v in verdicts) < NOTICEABLE_MS


def test_a_slowdown_ends_when_the_steps_recover():
    records = slowed_down(until=14_000)
    after = {request.id for request in records.requests if request.start_ns > ns(14_200)}
    slowed = {verdict["id"] for verdict, _ in charges(records, "slow_steps")}
    assert slowed
    assert not slowed & after


@pytest.mark.parametrize(
    "records",
    [
        lambda: slowed_down(until=9000),
        lambda: run({"seconds": 16, "rate": 2, "slots": 1024, "jobs": burst(600, 1, 250)}),
        lambda: run({"seconds": 16, "rate": 2, "jobs": [Job("long", 4000, 100, 200, computed=3 * 10**6)]}),
        lambda: with_graphs(32, burst(40, 1, 300), is_said=False, seconds=16),
        lambda: sampled(20, jobs=[Job("costly", 4000, 20, 60)], asks={"costly": {"adapter": "a"}}),
        lambda: replace(slowed_down(), host=host_samples("worker0", (6000, 99_000), 28, waiting=0.67)),
    ],
    ids=["brief", "larger batches", "a longer context", "a cliff", "an adapter", "another cause"],
)
def test_this_is_no_slowdown_of_the_same_work(records):
    assert not totals(records())["slow_steps"]


def test_steps_from_before_the_engine_became_quick_are_not_held_to_that():
    records, history = Engine(30, 6, slow=[(0, 8000, 3, None)]).run(), EngineHistory()
    list(diagnose(records, history=history))
    assert history.paces["", ""].best
    assert not any("slow_steps" in verdict.causes for verdict in diagnose(records, history=history))


def test_an_option_that_adds_less_than_the_noise_has_no_price():
    assert totals(sampled(0.8))["sampling_cost"]
    assert not totals(sampled(0.8, noise=0.5))["sampling_cost"]


def between(records, start_ms, end_ms):
    return Records(
        **{
            name: [row for row in rows if ns(start_ms) <= getattr(row, TABLES[name].time) < ns(end_ms)]
            for name, rows in records.tables()
        }
    )


def lost_ms(verdicts, cause):
    """By request, where it is much."""
    found = ((each["id"], charge) for each in verdicts for charge in each["causes"] if charge["cause"] == cause)
    return {name: charge for name, charge in found if charge["ms"] > 100}


def assert_agrees(verdicts, records, cause, from_ms=0):
    """With the verdicts that come from reading all rows at once."""
    later = {request.id for request in records.requests if request.end_ns > ns(from_ms)}
    whole = lost_ms((story.explain(each) for each in diagnose(records) if each.id in later), cause)
    found = lost_ms((each for each in verdicts if each["id"] in later), cause)
    assert len(found.keys() & whole.keys()) > 0.9 * len(found.keys() | whole.keys()) > 0
    for name in found.keys() & whole.keys():
        assert found[name]["ms"] == pytest.approx(whole[name]["ms"], rel=0.15)
        assert found[name].get("subject") == whole[name].get("subject")
