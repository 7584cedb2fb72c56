"""Each engine's flags. vLLM has two for its slots and two for its tokens, and the lower of each pair is the limit."""

import re
from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose
from laggard.diagnosis.causes import BY_NAME
from laggard.records.engines import ENGINES, Engine, EngineSettings, flags_of_any_engine
from laggard.records.engines import SETTINGS as SETTING_NAMES
from laggard.records.rows import Process, Verdict
from laggard.reports.tail.advice import advice_for
from tests.diagnosis.test_causes import burst, run

SETTINGS = {"--max-num-seqs": "256", "--max-num-active-seqs": "16"}


def worded(cause, processes, charges):
    return advice_for(cause, processes, charges)["advice"]


def test_a_queue_behind_the_tighter_flag_is_judged_as_behind_the_usual_one():
    records = run({"slots": 16, "jobs": burst(60)})
    usual = list(diagnose(records))
    for process in records.processes:
        process.settings |= SETTINGS
    assert list(diagnose(records)) == usual


def test_advice_names_the_flag_that_is_in_force():
    verdict = replace(next(iter(diagnose(run()))), replica="a")

    def advice(settings):
        process = Process(0, "engine", replica="a", engine="vllm", settings=settings)
        return worded("queueing", [process], [(verdict, 1.0, {"cause": "queueing", "ms": 9.0})])

    assert advice(SETTINGS).startswith("Raise --max-num-active-seqs (now 16) ")
    assert advice(SETTINGS | {"--max-num-active-seqs": "256"}).startswith("Raise --max-num-seqs (now 256) ")


def test_an_engine_with_a_table_is_judged_and_advised_by_its_own_flags(monkeypatch):
    monkeypatch.setitem(ENGINES, "other", Engine("Other", {"slots": ("--seats",)}))
    records = run({"slots": 16, "jobs": burst(60)})
    [process] = records.processes

    def queued_ms(seats):
        process.engine, process.settings = "other", {"--seats": seats}
        parts = (zip(verdict.causes, verdict.cause_ms, strict=True) for verdict in diagnose(records))
        return sum(dict(part).get("queueing", 0) for part in parts)

    assert queued_ms("999") < queued_ms("16") / 10
    assert worded("preemption", [process], []) == (
        "Raise the KV cache's share of GPU memory if it leaves memory unused, or admit fewer with --seats (now 16)."
    )


def charged(engine, replica="a", tokens=8):
    return Verdict("r", 1, 1, 9, 0, replica=replica, engine=engine, output_tokens=tokens), 1.0, {"ms": 9.0}


@pytest.mark.parametrize("engine", ["", "mine", "tgi"])
def test_an_engine_without_a_table_gets_no_flag_even_beside_one_that_has_a_table(engine):
    processes = [Process(0, "engine", replica="b", engine="vllm", settings=SETTINGS)]
    for cause in BY_NAME:
        assert not re.search(r"--\w|VLLM|SGLANG|vLLM", worded(cause, processes, [charged(engine)]))


def test_an_engine_without_a_table_keeps_a_known_flag_that_it_says_it_has():
    process = Process(0, "engine", replica="a", engine="mine", settings={"--max-num-seqs": "4"})
    assert worded("queueing", [process], [charged("mine")]).startswith("Raise --max-num-seqs (now 4) ")


@pytest.mark.parametrize("engine", ENGINES)
def test_advice_has_no_other_engines_flag(engine):
    own = {flag for flags in ENGINES[engine].flags.values() for flag in flags}
    foreign = {flag for setting in SETTING_NAMES for flag in flags_of_any_engine(setting)} - own
    mixed = [charged(engine), charged(engine), charged("vllm", "b")]
    assert EngineSettings({}, engine).flag("slots") in worded("queueing", [], mixed)
    for cause in BY_NAME:
        assert foreign.isdisjoint(re.findall(r"[\w=.-]*\w", worded(cause, [], mixed)))


@pytest.mark.parametrize("tokens", [None, 0])
@pytest.mark.parametrize("engine", ["", *ENGINES])
def test_a_model_that_generates_no_tokens_hears_of_none_and_of_no_cache(engine, tokens):
    for cause in ("queueing", "batch_size", "replica_imbalance", "zombie_request", "retry_fallback", "cpu_fallback"):
        assert not re.search("token|KV", worded(cause, [], [charged(engine, tokens=tokens)]))
