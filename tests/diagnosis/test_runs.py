from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.runs import Runs
from laggard.records.batches import Work, compress
from laggard.records.rows import Records, Request, Step


def test_context_grows_by_the_drafts_that_were_accepted():
    steps = [Step(n, n, n + 1, drafted=4, accepted=1) for n in range(1, 11)]
    steps = list(compress((step, {"a": Work(0, 5, 100 + 2 * n)}) for n, step in enumerate(steps)))
    runs = Runs(Columns.of(steps), Evidence("", Records(), [Request("a", 0, 11)]))
    assert runs.count == 1
    assert runs.total(runs.context_0, runs.growth).tolist() == list(range(100, 120, 2))
    assert runs.total(runs.tokens).tolist() == [5] * 10
