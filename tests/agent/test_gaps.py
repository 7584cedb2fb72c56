import random
from array import array
from itertools import accumulate

from laggard.agent.gaps import note_all_chunks
from laggard.records.latency import note_chunks
from laggard.records.rows import Request


def test_many_requests_at_once_get_what_each_would_alone():
    rng = random.Random(1)

    def gap_ns():
        return rng.choice([0, 1, 2, -5, 10**7, round(rng.lognormvariate(16, 2)), rng.randrange(10**15)])

    for _ in range(100):
        lengths = rng.choices([0, 1, 2, 3, 60], k=rng.randrange(8))
        chunks = [list(accumulate(gap_ns() for _ in range(length))) for length in lengths]
        together, alone = ([Request("r", 0, 1) for _ in chunks] for _ in range(2))
        note_all_chunks([(request, array("q", own)) for request, own in zip(together, chunks, strict=True)])
        for request, own in zip(alone, chunks, strict=True):
            note_chunks(request, own)
        assert together == alone
