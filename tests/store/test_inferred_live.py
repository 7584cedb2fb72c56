"""What is inferred from files is inferred by the collector too, which reads its evidence from the store."""

from dataclasses import replace

import pytest

from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch
from laggard.store import read
from laggard.store.write import write_batch
from tests.diagnosis.test_inferred import CASES
from tests.support.collecting import judge_all
from tests.support.rows import request
from tests.support.stores import WAYS, empty, fresh_store


@pytest.fixture(scope="module", params=WAYS)
def lost_ms(request):
    """Stores records, has them judged, and gives the most that a request lost to each cause."""

    def judge(records):
        empty(database)
        write_batch(database, Batch("test", 0, records))
        judge_all(database)
        most = {}
        verdicts = read.page(database, "verdicts", TimeRange())[0]
        assert len(verdicts) == len(records.requests)
        for verdict in verdicts:
            for cause, *ms in zip(verdict.causes, verdict.cause_ms, verdict.cause_ttft_ms, strict=True):
                most[cause] = max(most.get(cause, 0), *ms)
        return most

    with fresh_store(request, request.param) as database:
        yield judge


@pytest.mark.parametrize("cause", ["zombie_request", "replica_imbalance", "cpu_fallback"])
def test_it_is_found_through_the_store(lost_ms, cause):
    assert lost_ms(CASES[cause][0]())[cause] > 100


def test_a_scraped_engines_full_cache_is_not_another_replicas(lost_ms):
    records = CASES["kv_full"][0]()
    records.gauges = [replace(gauge, replica="scraped") for gauge in records.gauges]
    records.requests.append(replace(records.requests[0], id="its own", replica="scraped"))
    for row in records.requests[:-1]:
        row.replica = "odd \\ '\n\t\0 %s {x}"
    assert lost_ms(records).keys() & {"kv_full", "queueing"} == {"queueing"}


def test_requests_that_are_days_apart_all_get_their_verdicts(lost_ms):
    lost_ms(Records([request(f"r{day}", 10**18 + day * 86_400 * 10**9)[0] for day in range(3)]))
