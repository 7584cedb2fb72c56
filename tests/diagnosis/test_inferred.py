"""Causes that show in requests' own times: each has a case, and a look-alike in which it must stay silent."""

import json
import random
from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose, story
from laggard.files.recording.read import read_recordings
from laggard.records.latency import note_chunks
from laggard.records.rows import Gauge, Records, Request
from laggard.records.verdicts import culprit_name
from tests.support.engine_model import Engine, Job, gpu_samples, ns

MS = 1_000_000
CLIENTS = ("id", "start_ns", "end_ns", "observer", "tenant", "prompt_tokens", "output_tokens", "first_chunk_ns")
GAPS = ("max_gap_ns", "max_gap_end_ns", "gap_bins", "gap_counts")


def run(**engine):
    return Engine(**{"seconds": 8} | engine).run()


def burst(count, prompt=20, output=60):
    return [Job(f"burst{n}", 4000 + n, prompt, output, "dune") for n in range(count)]


def spans_only(records, **tables):
    return Records(records.requests, **tables)


def client_only(records, names=CLIENTS + GAPS, **tables):
    return Records([Request(**{name: getattr(row, name) for name in names}) for row in records.requests], **tables)


def changed(records, name, **fields):
    rows = [replace(row, **fields) if row.id.startswith(name) else row for row in records.requests]
    return replace(records, requests=rows)


def row_of(records, name):
    return next(row for row in records.requests if row.id == name)


def gauges(during, **fields):
    usual = {"waiting": 0, "kv_usage": 0.2, "preemptions_total": 0}
    return [Gauge(ns(t), **usual | (fields if during[0] <= t < during[1] else {})) for t in range(0, 16_000, 250)]


def retried(records):
    began = row_of(records, "r9").start_ns
    return changed(records, "r9", start_ns=began - 2000 * MS, attempt_ns=began, attempts=2, failed_upstream="east")


def clumped(records, size=20, which=""):
    for row in (row for row in records.requests if row.id.startswith(which)):
        pace = (row.last_token_ns - row.first_token_ns) // (row.output_tokens - 1)
        due = [min(row.output_tokens - 1, n // size * size + size - 1) for n in range(row.output_tokens)]
        note_chunks(row, [row.first_token_ns + pace * last + 5000 * (n % size) for n, last in enumerate(due)])
    return records


def abandoned(goes_on):
    records = run(slots=2, rate=3, jobs=[Job("ghost", 1000, 50, 700)])
    ghost = row_of(records, "ghost")
    return changed(records, "ghost", outcome="cancelled", end_ns=ns(1500) if goes_on else ghost.last_token_ns - MS)


def cached(share):
    alike = [Job(f"alike{n}", 5000 + n * 600, 12_000, 5, computed=round(12_000 * share)) for n in range(4)]
    records = run(rate=2, jobs=[Job("miss", 3000, 12_000, 5), *alike])
    for row in records.requests:
        row.tenant, row.cached_tokens = "acme", 0 if row.id == "miss" else round(row.prompt_tokens * share)
    return records


def two_replicas(**peers):
    busy, peer = run(slots=16, jobs=burst(60)), run(slots=16, seed=1, **peers)
    return Records([replace(row, replica=name) for name, its in (("a", busy), ("b", peer)) for row in its.requests])


def slow_spell(utilization):
    samples = gpu_samples(1, (0, 99_000), [0], seconds=30, utilization_percent=90)
    for sample in (each for each in samples if each.t_ns >= ns(5000)):
        sample.utilization_percent = utilization
    return client_only(run(rate=3, slow=[(5000, 99_000, 8, None)]), gpus=samples)


# Cause: (what shows it, its culprit, what looks like it and is not).
CASES = {
    "retry_fallback": (lambda: retried(run()), "east", run),
    "proxy_buffering": (lambda: clumped(run()), None, lambda: clumped(run(), which="r2")),
    "zombie_request": (lambda: abandoned(goes_on=True), "ghost", lambda: abandoned(goes_on=False)),
    "prefix_cache_miss": (lambda: cached(0.9), "miss", lambda: cached(0.1)),
    "replica_imbalance": (lambda: two_replicas(rate=4), "a", lambda: two_replicas(jobs=burst(60))),
    "cpu_fallback": (lambda: slow_spell(0), "", lambda: slow_spell(90)),
    "queueing": (
        lambda: client_only(run(slots=16, jobs=burst(60))),
        "burst",
        lambda: client_only(run(stops=[(4000, 900)], rate=8)),
    ),
    "prefill_stall": (
        lambda: client_only(run(jobs=[Job("long", 4000, 20_000, 5)])),
        "long",
        lambda: client_only(run(stops=[(4000, 900)])),
    ),
    "kv_full": (
        lambda: spans_only(run(slots=16, jobs=burst(60)), gauges=gauges((4000, 9000), waiting=9, kv_usage=0.99)),
        "burst",
        lambda: spans_only(run(slots=16, jobs=burst(60)), gauges=gauges((4000, 9000), waiting=9)),
    ),
    "preemption": (
        lambda: client_only(
            run(cache=5000, jobs=burst(8, 400, 400), rate=2),
            gauges=[Gauge(ns(t), waiting=1, preemptions_total=t // 250) for t in range(0, 16_000, 250)],
        ),
        "burst",
        lambda: client_only(run(stops=[(4000, 900)]), gauges=gauges((4000, 5000), waiting=3)),
    ),
}


def charges(records, cause):
    explained = list(map(story.explain, diagnose(records)))
    for verdict in explained:
        parts = [verdict["own_ms"], *(charge["ms"] for charge in verdict["causes"])]
        assert sum(parts) == pytest.approx(verdict["latency_ms"], abs=0.01)
        assert min(parts) >= 0
    return [(verdict, charge) for verdict in explained for charge in verdict["causes"] if charge["cause"] == cause]


def size(charge):
    return charge.get("ttft_ms", charge["ms"])


@pytest.mark.parametrize("cause", CASES)
def test_it_is_found_with_its_culprit(cause):
    shows, culprit, _ = CASES[cause]
    verdict, charge = max(charges(shows(), cause), key=lambda pair: size(pair[1]))
    assert size(charge) > 100
    assert charge["basis"] == ("measured" if cause in ("retry_fallback", "proxy_buffering") else "inferred")
    assert culprit is None or culprit_name(charge["culprits"][0]).startswith(culprit)
    assert ("(inferred)" in verdict["story"]) == (charge["basis"] == "inferred")


@pytest.mark.parametrize("cause", CASES)
def test_it_stays_silent(cause):
    assert max((size(charge) for _, charge in charges(CASES[cause][2](), cause)), default=0) < 100


def test_buffering_is_inferred_from_a_client_alone_and_costs_the_first_token_not_the_last():
    found = charges(client_only(clumped(run())), "proxy_buffering")
    assert len(found) > 100
    assert {charge["basis"] for _, charge in found} == {"inferred"}
    assert all(0 < charge["ms"] < 1 < 50 < charge["ttft_ms"] for _, charge in found)


def test_a_long_prompt_is_found_without_its_size():
    names = [name for name in CLIENTS + GAPS if not name.endswith("tokens")]
    records = client_only(run(budget=30_000, jobs=[Job("long", 4000, 20_000, 5)]), names)
    _, charge = max(charges(records, "prefill_stall"), key=lambda pair: pair[1]["ms"])
    assert charge["culprits"][0]["request"] == "long"
    assert charge["ms"] > 500


def test_without_start_times_no_request_is_blamed():
    records = changed(CASES["prefill_stall"][0](), "", clock="none")
    assert {cause for verdict in diagnose(records) for cause in verdict.causes} == {"unexplained"}


def test_a_long_prompt_to_a_hosted_api_stalls_nobody():
    others, alone = run(), run(rate=0.01, jobs=[Job("long", 4000, 20_000, 5)])
    assert not charges(client_only(Records(others.requests + alone.requests)), "prefill_stall")


def test_a_prompt_that_is_read_in_chunks_is_found_without_its_size_and_those_who_waited_are_not_blamed():
    names = [name for name in CLIENTS + GAPS if not name.endswith("tokens")]
    jobs = [Job("stream", 3900, 20, 60), Job("long", 4000, 20_000, 5), *burst(4)[1:]]
    found = charges(client_only(run(rate=1, seed=2, jobs=jobs), names), "prefill_stall")
    assert {charge["culprits"][0]["request"] for _, charge in found if charge["ms"] > 300} == {"long"}


@pytest.mark.parametrize("rate", [3, 30])
def test_uneven_calls_to_a_hosted_api_stall_nobody(rate):
    rng, rows = random.Random(0), []
    for n in range(600):
        prompt, output, start = int(rng.lognormvariate(6, 1.3)) + 1, int(rng.lognormvariate(4, 1)) + 2, n * 1000 / rate
        first = start + (100 + prompt / 10) * rng.lognormvariate(0, 0.6)
        row = Request(f"r{n}", ns(start), ns(first + output * 20 * rng.lognormvariate(0, 0.4)), observer="client")
        rows.append(replace(row, first_chunk_ns=ns(first), prompt_tokens=prompt, output_tokens=output))
    assert len(charges(Records(rows), "prefill_stall")) < 6


@pytest.mark.parametrize(("wait_ms", "chunk_ms", "is_buffered"), [(2, 0.1, False), (200, 0, False), (30, 8, True)])
def test_a_stream_in_one_clump_was_buffered_only_if_its_chunks_took_time_to_make(wait_ms, chunk_ms, is_buffered):
    rows = []
    for n, chunks in enumerate(range(8, 40, 3)):
        first_ns = ns(n * 1000 + wait_ms + chunks * chunk_ms)
        rows.append(Request(f"r{n}", ns(n * 1000), first_ns + MS, observer="client"))
        note_chunks(rows[-1], [first_ns + 1000 * chunk for chunk in range(chunks)])
    assert bool(charges(Records(rows), "proxy_buffering")) == is_buffered


def client_verdicts(folder):
    verdicts = map(story.explain, diagnose(client_only(read_recordings([folder]))))
    return json.loads((folder / "labels.json").read_text()), {verdict["id"]: verdict for verdict in verdicts}


@pytest.mark.parametrize("name", ["long_prefill", "long_prefill_unchunked"])
def test_a_clients_times_name_the_long_prompt_in_real_recordings(shared, name):
    labels, verdicts = client_verdicts(shared / "recordings" / name)
    right = []
    for request, label in labels["requests"].items():
        if min(max(label["injected_ms"].values(), default=0), label["excess_ms"] or 0) >= 200:
            top = verdicts[request]["causes"][0]
            culprits = {
                each for window in label["windows"] for each in labels["windows"][window]["culprit"]["requests"]
            }
            right.append(top["cause"] == "prefill_stall" and top["culprits"][0]["request"] in culprits)
    assert sum(right) >= 0.8 * len(right) > 0


@pytest.mark.parametrize("name", ["healthy", "healthy_tp2", "cold_start"])
def test_a_clients_times_accuse_nobody_in_a_healthy_recording(shared, name):
    _, verdicts = client_verdicts(shared / "recordings" / name)
    named = [charge for verdict in verdicts.values() for charge in verdict["causes"] if "basis" in charge]
    assert max((charge["ms"] for charge in named), default=0) < 100
