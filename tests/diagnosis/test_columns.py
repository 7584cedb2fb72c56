"""Rows read as arrays give what the rows say, however they were joined and cut, and whatever holds them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from laggard.collector.judging import arrow
from laggard.diagnosis.arrays import last_of_each, most_before
from laggard.diagnosis.columns import Columns
from laggard.records.rows import Step
from laggard.runtime.measuring import NULL
from laggard.store.write import arrow_table

NUMBERS, NAMES = st.integers(0, 2**63 - 1), st.sampled_from(["", "a", "b", "é"])
STEPS = st.builds(
    Step, NUMBERS, NUMBERS, NUMBERS, NAMES, waiting=st.none() | NUMBERS, leaves=st.lists(NAMES, max_size=3)
)


def as_stored(steps):
    """Cut from a longer table, as a replica's rows are."""
    return arrow.ArrowColumns(Step, arrow_table("steps", [Step(0, 0, 0, leaves=["x"]), *steps]).slice(1))


@given(
    st.lists(st.tuples(st.sampled_from([Columns.of, as_stored]), st.lists(STEPS, max_size=4)), max_size=3), st.data()
)
def test_joined_and_cut_rows_give_their_own_values(parts, data):
    steps, columns = [step for _, own in parts for step in own], Columns.joined(*(make(own) for make, own in parts))
    cut = data.draw(st.slices(len(steps)).map(lambda each: slice(each.start, each.stop)))
    places = data.draw(st.lists(st.sampled_from(range(len(steps[cut]))))) if steps[cut] else []
    steps, columns = [steps[cut][place] for place in places], columns[cut].take(np.array(places, dtype=int))
    assert list(columns) == steps
    assert columns.ints("waiting").tolist() == [NULL if step.waiting is None else step.waiting for step in steps]
    assert np.isnan(columns.floats("waiting")).tolist() == [step.waiting is None for step in steps]
    left = list(zip(columns.row_of_items("leaves").tolist(), columns.items("leaves"), strict=True))
    assert left == [(place, name) for place, step in enumerate(steps) for name in step.leaves]
    by_replica = [(name, list(own)) for name, own in columns.grouped("replica").items()]
    names = dict.fromkeys(step.replica for step in steps)
    assert by_replica == [(name, [step for step in steps if step.replica == name]) for name in names]


@given(st.lists(st.integers(-3, 3)))
def test_the_last_of_each_key_is_what_a_dictionary_keeps(keys):
    assert last_of_each(np.array(keys, dtype=int)).tolist() == [*{key: n for n, key in enumerate(keys)}.values()]


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-1e18, 1e18))))
def test_the_most_before_stays_within_its_group(pairs):
    pairs.sort(key=lambda pair: pair[0])
    found = most_before(np.array([value for _, value in pairs]), np.array([group for group, _ in pairs], dtype=int))
    before = ([value for other, value in pairs[:n] if other == group] for n, (group, _) in enumerate(pairs))
    assert found.tolist() == [max(values, default=-np.inf) for values in before]
