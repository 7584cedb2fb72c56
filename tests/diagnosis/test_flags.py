"""Each engine's flags. vLLM has two for its slots and two for its tokens, and the lower of each pair is the limit."""

from dataclasses import replace

from laggard.diagnosis import diagnose
from laggard.records.engines import ENGINES, Engine
from laggard.records.rows import Process
from laggard.reports.tail.blame import advice_for
from tests.diagnosis.test_causes import burst, run

SETTINGS = {"--max-num-seqs": "256", "--max-num-active-seqs": "16"}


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
        return advice_for("queueing", [process], [(verdict, 1.0, {"cause": "queueing", "ms": 9.0})])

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
    assert advice_for("preemption", [process], []) == (
        "Raise the KV cache's share of GPU memory if it leaves memory unused, or admit fewer with --seats (now 16)."
    )


def test_an_engine_without_a_table_is_told_whose_flags_the_advice_has():
    processes = [Process(0, "engine", engine="unknown")]
    assert advice_for("queueing", processes, []).endswith(" The flags are vLLM's.")
    assert "vLLM" not in advice_for("cold_start", processes, [])
