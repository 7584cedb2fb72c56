from dataclasses import replace

from laggard.records.objectives import OTHER_GROUPS
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch
from laggard.store import names
from laggard.store.queries import seen
from laggard.store.write import arrow_table, write_batch
from tests.support.rows import request
from tests.support.stores import roll_up_now, sizes

USUAL = replace(request(start_ns=10**18)[0], model="chat", route="/v1", tenant="acme", labels={"zone": "b"})


def flood(numbers):
    """Each has names of its own."""
    return [
        replace(USUAL, id=n, model=n, route=n, tenant=n, replica=n, labels={"zone": "b", "run": n, n: n})
        for n in map(str, numbers)
    ]


def test_a_flood_of_names_leaves_rollups_and_filters_bounded_and_every_request_counted(database, monkeypatch):
    for limit in ("MAX_NAMES", "MAX_REPLICAS"):
        monkeypatch.setattr(names, limit, 5)
    for number in range(3):
        usual = [replace(USUAL, id=f"usual{number}")] * 2
        write_batch(database, Batch("test", number, Records([*flood(range(number * 200, number * 200 + 200)), *usual])))
    roll_up_now(database)
    assert sizes(database, "requests", "rollup_minute", "rollup_hour") == [606] * 3
    assert database.rows("SELECT uniqExact(tenant) FROM requests") == [(601,)]
    by_model = dict(database.rows("SELECT model, sum(samples) FROM rollup_hour WHERE metric = 'e2e' GROUP BY model"))
    assert (len(by_model), by_model["chat"], by_model[OTHER_GROUPS]) == (6, 6, 596)
    assert database.rows("SELECT uniqExact(model, route, replica) FROM rollup_minute") == [(7,)]
    # Of each of five keys five values; a shape; and one of each other label.
    assert database.rows("SELECT uniqExact(key, value) FROM seen") == [(5 * 5 + 1 + names.MAX_LABEL_KEYS - 1,)]
    assert "acme" in seen.filter_values(database, TimeRange())["tenant"]


def test_a_name_in_use_keeps_its_place_and_one_that_is_not_gives_it_up(monkeypatch):
    def unlisted(*tenants):
        marked = known.marked(arrow_table("requests", [replace(USUAL, tenant=tenant) for tenant in tenants]))
        return [row["tenant"] for row in marked.to_pylist() if row.get("unlisted")]

    monkeypatch.setattr(names, "MAX_NAMES", 2)
    now_s = 0
    known = names.NameLimiter(lambda: now_s)
    assert unlisted("once", "steady") == []
    now_s += names.TURN_S
    assert unlisted("new", "steady") == ["new"]
    now_s += names.TURN_S
    assert unlisted("rare", "new", "new", "steady") == ["rare"]
