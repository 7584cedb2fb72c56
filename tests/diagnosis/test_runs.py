import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.runs import Runs
from laggard.records.batches import Work, compress, expand
from laggard.records.rows import Records, Request, Step


def test_context_grows_by_the_drafts_that_were_accepted():
    steps = [Step(n, n, n + 1, drafted=4, accepted=1) for n in range(1, 11)]
    steps = list(compress((step, {"a": Work(0, 5, 100 + 2 * n)}) for n, step in enumerate(steps)))
    runs = Runs(Columns.of(steps), Evidence("", Records(), [Request("a", 0, 11)]))
    assert runs.count == 1
    assert runs.total(runs.context_0, runs.growth).tolist() == list(range(100, 120, 2))
    assert runs.total(runs.tokens).tolist() == [5] * 10


WORK = st.sampled_from([(8, 0), (0, 1)])


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from("abc"), WORK), st.booleans()), min_size=1, max_size=12))
def test_runs_hold_each_steps_members_even_when_steps_are_lost(batches):
    made = (
        (Step(n, n * 10**9 // 2, n * 10**9 // 2 + 1), {name: Work(*work, None) for name, work in batch.items()})
        for n, (batch, _) in enumerate(batches)
    )
    steps = [step for step, (_, is_lost) in zip(compress(made), batches, strict=True) if not is_lost]
    runs = Runs(Columns.of(steps), Evidence("", Records(), [Request("z", 0, 1)]))
    for tick, (_, batch) in enumerate(expand(steps)):
        inside = np.flatnonzero((runs.first <= tick) & (tick < runs.stop))
        found = {runs.owners[runs.owner[run]].id: Work(runs.prefill[run], runs.decode[run], None) for run in inside}
        assert (runs.known[tick], len(inside), found) == (batch is not None, len(batch or ()), batch or {})
