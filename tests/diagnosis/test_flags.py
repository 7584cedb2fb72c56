"""vLLM has two flags for its slots, and two for its tokens. The lower of each pair is the limit."""

from dataclasses import replace

from laggard.diagnosis import diagnose
from laggard.records.rows import Process
from laggard.reports.tail.advice import advice_for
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
