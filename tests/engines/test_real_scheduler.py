"""The hooks on vLLM's own scheduler and output processor."""

import json
import subprocess
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest

from lab.engine import VLLM
from lab.process import clean_environment
from laggard.engines.common.waits import MAX_WAITS
from laggard.records import wire
from tests.engines.hooked_names import missing, needed
from tests.support.rows import MS

pytestmark = [pytest.mark.engine, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def sent():
    here = Path(__file__).parent
    environment = clean_environment(PYTHONPATH=str(here.parents[1] / "src"), VLLM_NO_USAGE_STATS="1")
    command = [VLLM.with_name("python"), here / "real_scheduler.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    cases = json.loads(done.stdout.splitlines()[-1])
    assert cases["faults"] == [["dropped", [0]]], done.stderr[-3000:]
    return lambda case, kind: [msgspec.convert(it, wire.EVENTS[kind]) for its, it in cases[case] if its == kind]


def why(step):
    return step.waiting, step.deferred, step.stopped_by, step.blocked


def lengths_ms(events):
    assert all(before.end_ns == after.start_ns for before, after in pairwise(events))
    return [(event.end_ns - event.start_ns) // MS for event in events]


def test_it_has_every_name_that_the_plugin_uses():
    [packages] = VLLM.parents[1].glob("lib/python*/site-packages")
    assert needed(missing(packages)) == []


def test_a_head_that_does_not_fit_is_named_with_the_cache_half_empty(sent):
    steps = sent("blocked_head", "step")
    assert [why(step) for step in steps] == [(0, 0, "", "")] * 2 + [(2, 0, "kv_cache", "large")] * 3
    assert steps[-1].kv_usage < 0.5
    settings = sent("blocked_head", "hello")[0].facts["settings"]
    assert settings["--num-gpu-blocks-override"] == "130"
    assert settings.keys().isdisjoint(["--max-cudagraph-capture-size", "--max-loras"])


def test_an_eviction_is_the_cache_too(sent):
    assert {why(step) for step in sent("evicted", "step") if step.waiting} == {(1, 0, "kv_cache", "second")}


@pytest.mark.parametrize(("case", "limit"), [("slots", "slots"), ("budget", "token_budget")])
def test_other_limits_are_not_the_cache(sent, case, limit):
    assert {why(step) for step in sent(case, "step")} == {(1, 0, limit, "")}
    assert sent(case, "wait") == []


def test_a_wait_for_an_adapter_is_told_a_second_at_a_time(sent):
    waits = sent("adapter", "wait")
    assert {(wait.sequence, wait.kind, wait.subject) for wait in waits} == {("other", "adapter", "adapter-2")}
    assert lengths_ms(waits) == [1000, 1000, 500]
    assert {why(step) for step in sent("adapter", "step")} == {(1, 1, "", ""), (0, 0, "", "")}


def test_a_wait_for_a_grammar_ends_with_the_compile_and_keeps_only_a_hash(sent):
    [wait] = sent("grammar", "wait")
    assert (wait.kind, lengths_ms([wait]), len(bytes.fromhex(wait.subject))) == ("grammar", [1000], 4)
    assert [why(step) for step in sent("grammar", "step")] == [(1, 1, "", "")] * 100 + [(1, 0, "slots", "")] * 50


def test_a_waiting_connector_makes_few_steps_and_no_hole(sent):
    waits, steps = sent("remote", "wait"), sent("remote", "step")
    assert ({wait.kind for wait in waits}, lengths_ms(waits)) == ({"remote_kv"}, [1000, 202])
    assert [step.step for step in steps] == list(range(1, len(steps) + 1))
    assert len(steps) < 12
    assert [name for step in steps for name in step.finished] == ["remote"]
    work = next(n for n, step in enumerate(steps) if step.joins)
    assert steps[work].start_ns - steps[work - 1].end_ns <= MS


def test_thousands_of_waits_are_counted_and_their_rows_are_bounded(sent):
    assert {why(step) for step in sent("crowd", "step")} == {(3000, 3000, "", "")}
    assert len(sent("crowd", "wait")) == 2 * MAX_WAITS
    assert "some waits are missing" in sent("crowd", "hello")[-1].facts["not_visible"][0]


def test_a_speculative_step_has_totals_and_describes_nobody_again(sent):
    steps = sent("speculation", "step")
    assert [(step.drafted, step.accepted) for step in steps] == [(None, None)] + [(4, 1)] * 5
    assert [len(step.joins) for step in steps] == [1, 1, 0, 0, 0, 0]


def test_a_pause_begins_when_the_running_requests_have_finished(sent):
    steps, pauses = sent("paused", "step"), sent("paused", "pause")
    assert [hello.facts.get("paused") for hello in sent("paused", "hello")] == [None, True, False]
    assert ({pause.kind for pause in pauses}, lengths_ms(pauses)) == ({"paused"}, [1000, 1000, 500])
    assert pauses[0].start_ns == steps[4].end_ns
    assert [step.stopped_by for step in steps] == ["", *["paused"] * 5, ""]


def test_a_running_request_says_what_it_asks_of_sampling(sent):
    asked = {
        each.id: (each.adapter, each.n, each.sampling, each.logprobs, each.stream_interval)
        for each in sent("sampling", "open")
    }
    assert asked == {
        "costly": ("a", 8, ["random", "top_p", "penalties", "logprobs"], 20, 20),
        "plain": ("", 1, [], None, 20),
    }
