import numpy as np
import pytest
from ddsketch.mapping import LogarithmicMapping
from hypothesis import given
from hypothesis import strategies as st

from laggard.records.batches import FULL_EVERY_NS, Work, compress, expand
from laggard.records.latency import measure, spans
from laggard.records.rows import OUTCOMES, Request, Step
from laggard.records.shapes import bounds_label, shape_bounds, shape_of
from laggard.records.sketch import GAMMA, quantiles_ns, sketch
from tests.support.rows import MS, TOKEN_PHASES, request

MARKS = ("submitted_ns", "queued_ns", "first_scheduled_ns", "first_token_ns", "last_token_ns", "frontend_done_ns")


@given(st.lists(st.integers(2, 10**13), min_size=1, max_size=300), st.floats(0, 1))
def test_a_sketch_is_within_one_percent_of_numpy(durations, level):
    assert quantiles_ns(sketch(durations), [level]) == pytest.approx([np.quantile(durations, level)], rel=0.009)


def test_the_bins_are_ddsketchs():
    reference = LogarithmicMapping((GAMMA - 1) / (GAMMA + 1))
    for ns in (7, 12_345, 9_876_543, 10**12 + 1):
        assert sketch([ns]) == {reference.key(ns): 1}
        assert quantiles_ns(sketch([ns]), [0.5]) == pytest.approx([reference.value(reference.key(ns))])


def test_chunks_read_together_have_a_gap_of_zero():
    assert quantiles_ns(sketch([0, 0, 0, MS]), [0.5]) == [0]


def test_phases_follow_the_marks():
    ms = measure(request(queue=5, prefill=20, gaps=(10, 30))[0])
    assert [ms[phase] for phase in TOKEN_PHASES] == [2, 5, 20, 40, 2]
    assert (ms["e2e"], ms["ttft"], ms["max_gap"], ms["tpot"], ms["collective"]) == (69, 27, 30, 21, None)


@given(st.tuples(*[st.none() | st.integers(0, 3000)] * len(MARKS)), st.sampled_from(OUTCOMES))
def test_spans_tile_the_request_whatever_its_marks(marks, outcome):
    row = Request("r", 1000, 2000, outcome, **dict(zip(MARKS, marks, strict=True)))
    cut = spans(row)
    assert [span.start_ns for span in cut] + [2000] == [1000] + [span.end_ns for span in cut]
    assert all(span.start_ns <= span.end_ns for span in cut)
    if None not in marks and list(marks[2:5]) == sorted(marks[2:5]):
        assert sum(measure(row)[phase] for phase in TOKEN_PHASES) == pytest.approx(measure(row)["e2e"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"outcome": "failed", "http_status": 400}, {"frontend": 100}),
        ({"outcome": "cancelled", "submitted_ns": MS, "queued_ns": 2 * MS}, {"frontend": 1, "queue": 99}),
        ({"outcome": "cancelled", "submitted_ns": MS}, {}),
        ({"outcome": "completed"}, {}),
        ({"outcome": "completed", "submitted_ns": MS, "frontend_done_ns": 98 * MS}, {"network": 2}),
    ],
)
def test_a_phase_without_both_marks_is_null(fields, expected):
    ms = measure(Request("r", 0, 100 * MS, **fields))
    assert {phase: ms[phase] for phase in TOKEN_PHASES if ms[phase] is not None} == expected


def test_shapes_include_their_lower_edge():
    bounds = shape_bounds(shape_of(Request("r", 0, 1, prompt_tokens=512, output_tokens=10**6)))
    assert bounds == {"prompt_tokens": [512, 2048], "output_tokens": [2048, None]}
    assert [bounds_label(side) for side in (*bounds.values(), None)] == ["512–2047", "2048+", "unknown"]


works = st.builds(Work, st.integers(0, 2), st.integers(0, 1), st.none() | st.integers(0, 3))
batches = st.lists(st.dictionaries(st.sampled_from("abcd"), works), min_size=1, max_size=30)


def steps_of(listed):
    every = FULL_EVERY_NS // 5
    return list(compress((Step(n, n * every, n * every + 1), batch) for n, batch in enumerate(listed)))


@given(batches)
def test_joins_and_leaves_give_back_every_batch(listed):
    assert [batch for _, batch in expand(steps_of(listed))] == listed


@given(batches, st.integers(0, 29))
def test_after_a_lost_step_members_are_unknown_until_a_full_one(listed, lost):
    for step, batch in expand(step for step in steps_of(listed) if step.step != lost):
        hidden = lost < step.step < lost - lost % 5 + 5
        assert batch == (None if hidden else listed[step.step])
