import random
from collections import Counter

from laggard.agent.traces import TracePicker
from tests.support.rows import MS, request


def kept(picker, pairs):
    reasons = [picker.reason_to_keep(row, len(trace.chunk_ns), n * MS) for n, (row, trace) in enumerate(pairs)]
    return [(row, reason) for (row, _), reason in zip(pairs, reasons, strict=True) if reason]


def test_each_shape_has_its_own_p99_beside_a_uniform_sample():
    rng = random.Random(1)
    pairs = [
        request(str(n), prefill=prompt * rng.lognormvariate(0, 0.3), gaps=(), prompt_tokens=prompt)
        for n, prompt in enumerate([10, 5000] * 5000)
    ]
    chosen = kept(TracePicker(0.02, 1e6, rng), pairs)
    reasons = Counter((reason, row.prompt_tokens) for row, reason in chosen)
    for prompt in (10, 5000):
        assert 35 <= reasons["slow", prompt] <= 80
        assert 70 <= reasons["sample", prompt] <= 130
        slowest = sorted((row for row, _ in pairs if row.prompt_tokens == prompt), key=lambda row: -row.end_ns)[:20]
        assert {row.id for row in slowest} <= {row.id for row, _ in chosen}


def test_one_long_gap_is_enough():
    usual = [request(str(n), gaps=[10] * 20) for n in range(200)]
    stalled = request("stalled", gaps=[1] * 19 + [100])
    assert [row.id for row, _ in kept(TracePicker(0, 1e6), [*usual, stalled])] == ["0", "stalled"]


def test_the_sample_leaves_half_of_the_budget_to_failures():
    picker = TracePicker(1, kb_per_s=1)
    ordinary, failed = [request(gaps=())] * 1000, [request(gaps=(), outcome="failed")] * 1000
    reasons = Counter(filter(None, (picker.reason_to_keep(row, 1, 0) for row, _ in ordinary + failed)))
    assert reasons == {"slow": 1, "sample": 141, "failed": 143}  # 60 kB at 210 bytes each.
    assert picker.over_budget == 2000 - reasons.total()
