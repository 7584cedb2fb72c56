"""Advice is followed on the made-up engine, and its words are held to what the rows know."""

import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest

from laggard.alerts.judgements import Trouble
from laggard.alerts.why import AlertMaker
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.diagnosis import diagnose
from laggard.records.latency import measure
from laggard.records.rows import Process, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.replay import advisor
from laggard.reports.replay.advising import Complaint
from laggard.reports.tail.advice import advice_for
from laggard.reports.tail.settling import go_one_way, heed_cache
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.write import write_batch
from tests.support.engine_model import Engine, Job, ns
from tests.support.recordings import write_lines

SLO = "ttft p99 < 200ms"


def crowded(**settings):
    return Engine(**{"seconds": 8, "rate": 16, "slots": 5} | settings).run()


def p99(records, metric):
    return np.quantile([measure(request)[metric] for request in records.requests], 0.99)


@pytest.fixture
def report(cli, tmp_path):
    def of(records, *flags):
        return json.loads(cli("report", write_lines(tmp_path, [records]), "--json", *flags).out)

    return of


def test_following_the_number_meets_the_objective_and_a_collector_and_its_alert_give_the_same(report, database):
    records = crowded()
    found = report(records, "--slo", SLO)
    fix, replayed = found["headline"]["fix"], found["headline"]["replay"]
    assert re.match(r"Set --max-num-seqs \d+ \(now 5\): TTFT P99 about [\d.]+ ms, from [\d.]+ s", fix)
    assert found["causes"][0]["advice"] == found["objectives"][0]["why"]["advice"] == fix
    truth = p99(crowded(slots=replayed["set"]["max-num-seqs"]), "ttft")
    low, high = replayed["latency_ms"]["ttft"]["p99_range"]
    assert low < truth < min(high, 200)

    records.verdicts = list(diagnose(records))
    write_batch(database, Batch("test", 0, records, imported=False))
    time = TimeRange(ns(0), ns(60_000))
    asked = {"slo": SLO, **{name: str(t_ns) for name, t_ns in time._asdict().items()}}
    assert QUESTIONS["overview"](Call(database, asked))["headline"]["fix"] == fix

    def ask(query, *arguments):
        if query.__name__ == "fix_soon":  # It would give up on a busy machine.
            query = advisor.stored_fix
        return [] if query.__name__ == "slowest" else query(database, *arguments)

    trouble = Trouble({}, "It is missed.", time, metric="ttft", part="ttft", objective=parse_objective(SLO))
    assert AlertMaker(ask, ask, "http://dash").make("ObjectiveBreached", trouble, time.end_ns).advice == fix


def test_long_gaps_get_a_smaller_budget_with_what_that_costs(report):
    def stalled(**settings):
        return Engine(seconds=8, rate=10, jobs=[Job(f"long{n}", 900 * n, 6000, 4) for n in range(8)], **settings).run()

    headline = report(stalled(budget=8192), "--slo", "max_gap p99 < 60ms")["headline"]
    [(flag, value)] = headline["replay"]["set"].items()
    assert flag in ("max-num-batched-tokens", "long-prefill-token-threshold")
    assert p99(stalled(budget=value), "max_gap") < 60
    assert re.search(r"longest-gap P99 about \d+ ms, from \d+ ms; [a-z ]+ about \d+% longer\.", headline["fix"])


def test_where_no_flag_helps_it_counts_replicas(report):
    headline = report(Engine(seconds=4, rate=130, slots=64, scale=2).run(), "--slo", "e2e p99 < 2500ms")["headline"]
    assert headline["fix"].startswith("Run 2 replicas (now 1): end-to-end P99 about ")
    assert "add replicas" not in headline["fix"]


def test_without_steps_it_stays_in_words(report):
    headline = report(replace(crowded(), steps=[], ranks=[]), "--slo", SLO)["headline"]
    assert headline["replay"] is None
    assert headline["fix"].startswith("Raise --max-num-seqs (now 5) if the KV cache has room, ")


def test_a_queue_behind_a_fault_stays_in_words(report):
    assert report(crowded(slots=12, stops=[(3000, 2500)]), "--slo", SLO)["headline"]["replay"] is None


def worded(cause, engine="vllm", prompt_tokens=None, **flags):
    process = Process(0, "engine", engine=engine, settings={f"--{k.replace('_', '-')}": v for k, v in flags.items()})
    charge = {"cause": cause, "ms": 9.0, "culprits": [{"request": "r", "prompt_tokens": prompt_tokens}]}
    return advice_for(cause, [process], [(Verdict("v", 0, 1, 10, 1, output_tokens=9, engine=engine), 1.0, charge)])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
def test_only_long_prompts_are_sent_to_replicas_of_their_own(engine):
    assert "of their own" in worded("prefill_stall", engine, 4000)["advice"]
    assert worded("prefill_stall", engine, 159)["advice"].endswith(", or add replicas.")


def test_what_is_set_is_not_advised_again():
    assert "threshold" in worded("prefill_stall", long_prefill_token_threshold="0")["advice"]
    assert "threshold" not in worded("prefill_stall", long_prefill_token_threshold="256")["advice"]
    assert "mixed" in worded("prefill_stall", "sglang", enable_mixed_chunk="False")["advice"]
    assert "mixed" not in worded("prefill_stall", "sglang", enable_mixed_chunk="True")["advice"]


@pytest.mark.parametrize(
    ("has_room", "start"),
    [(True, "Raise --max-num-seqs, add"), (False, "Add replicas, or"), (None, "Raise --max-num-seqs if the KV")],
)
def test_the_reader_is_not_asked_what_the_rows_know_of_the_cache(has_room, start):
    heed_cache(advice := worded("queueing"), has_room)
    assert advice["advice"].startswith(start)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp", "triton"])
@pytest.mark.parametrize("other", ["batch_size", "preemption", "cuda_graph_miss"])
def test_of_two_causes_only_the_first_moves_the_slots(engine, other):
    slots = {"vllm": "--max-num-seqs", "sglang": "--max-running", "llama.cpp": "--parallel", "triton": "max_batch_size"}
    for causes in (("queueing", other), (other, "queueing")):
        go_one_way(both := [worded(cause, engine) for cause in causes], None)
        assert [slots[engine] in each["advice"] for each in both] == [True, False]


def test_a_page_that_refreshes_starts_one_replay_and_never_waits_for_a_second(monkeypatch):
    started, may_end = [], threading.Semaphore(1)

    def slowly(_, asked):
        started.append(asked.requests)
        may_end.acquire()
        return {"sentence": str(asked.requests)}

    monkeypatch.setattr(advisor, "stored_fix", slowly)
    monkeypatch.setattr(advisor, "REST", 0)
    kept = advisor.Advisor()

    def asked(requests):
        return advisor.Asked(TimeRange(), Selection(), Complaint("queueing", parse_objective(SLO)), requests)

    assert kept.fix(None, asked(100)) == kept.fix_soon(None, asked(105)) == {"sentence": "100"}
    assert kept.fix_soon(None, asked(200)) == kept.fix_soon(None, asked(400)) == {"sentence": "100"}
    may_end.release()
    assert kept.fix(None, asked(200)) == {"sentence": "200"}
    kept.close()
    assert started == [100, 200]


def test_the_page_to_tune_on_says_why_it_has_nothing(database):
    assert "needs 10 completed requests" in QUESTIONS["trades"](Call(database, {"end_ns": str(ns(0))}))["why_not"]
