import re

import pytest

from laggard.alerts.incidents import FILE_NAME
from laggard.alerts.watch import MAX_OPEN
from laggard.store.queries.alerts import SlowRequest
from tests.alerts.world import MINUTE, QUEUEING, World, ns, once

SLO = "e2e p99 < 500ms for 10s"
ONCE = once("ObjectiveBreached")


@pytest.fixture
def world(tmp_path):
    """Breached for the first minute."""
    return World(tmp_path, SLO).traffic(60, bad=1).traffic(60)


def fail(*_):
    raise OSError("no")


def test_an_alert_says_what_broke_and_why_with_links(world):
    fired, resolved = world.run().sent
    assert fired.summary.startswith(f"{SLO} is breached: ")
    assert "(100%) missed it" in fired.summary
    assert (fired.cause, fired.culprit, fired.advice) == ("queueing", "tenant dune", "Add.")
    assert "70% is queueing" in fired.description
    assert fired.range_url.startswith("http://dash/?from=")
    assert "id=slow-1" in fired.request_url
    assert (resolved.fingerprint, resolved.starts_ns) == (fired.fingerprint, fired.starts_ns)
    assert re.fullmatch(
        rf"ObjectiveBreached \({SLO}\) lasted 1 min\. Now 0 of \d+ requests \(0%\) .*", resolved.summary
    )
    assert (resolved.ending, resolved.description) == ("recovered", f"Recovered. When it fired: {fired.summary}")


def test_the_cause_is_that_of_the_objectives_own_metric(tmp_path):
    world = World(tmp_path, "ttft p99 < 500ms for 10s").traffic(30, bad=1)
    world.causes = [QUEUEING, QUEUEING | {"cause": "prefill_stall", "shares": {"e2e": 0.1, "ttft": 0.9}}]
    fired = world.run().sent[0]
    assert fired.cause == "prefill_stall"
    assert "metric=ttft" in fired.range_url


def test_the_cause_is_that_of_all_that_missed_the_objective_and_not_only_of_the_slowest(world):
    world.check = lambda *_: [{"why": QUEUEING | {"cause": "prefill_stall", "title": "a prefill"}}]
    fired = world.run().sent[0]
    assert fired.cause == "prefill_stall"
    assert fired.description.startswith("Those that missed it lost 70% of that time to a prefill: tenant dune.")


def test_plain_overload_takes_the_place_of_a_culprit(world):
    world.causes = [QUEUEING | {"culprits": [], "overload": True}]
    assert world.run().sent[0].culprit == "more load than the engine can serve"


@pytest.mark.parametrize(
    ("metric", "cause"), [("decode", "batch_size"), ("network", "unexplained"), ("flow.context", "unexplained")]
)
def test_a_phase_is_blamed_only_on_what_can_act_in_it(tmp_path, metric, cause):
    world = World(tmp_path, f"{metric} p99 < 500ms for 10s").traffic(30, bad=1)
    world.causes = [QUEUEING, QUEUEING | {"cause": "batch_size", "shares": {"e2e": 0.2}}]
    alert = world.run().sent[0]
    assert alert.cause == cause
    assert f"lies outside {metric}" in alert.description


def test_with_no_cause_it_says_unexplained(world):
    world.tail_report = lambda *_: {"causes": [], "tail": None}
    assert world.run().sent[0].cause == "unexplained"


def test_failing_to_find_the_cause_holds_up_nothing(world):
    world.tail_report = world.slowest = fail
    assert world.run(until=35).story == ONCE[:1]


def test_imported_and_played_back_requests_never_alert(world):
    world.slowest = lambda *_: [SlowRequest("old", ns(0), live=False)]
    assert world.run().story == []


def test_a_restart_in_mid_incident_neither_repeats_nor_loses_it(world):
    world.run(until=40).restart(SLO)
    assert world.run().story == ONCE
    assert world.sent[0].starts_ns == world.sent[1].starts_ns


def test_a_crash_while_sending_repeats_the_very_same_alert(world):
    def send_and_crash(alert):
        world.sent.append(alert)
        raise KeyboardInterrupt

    world.send = send_and_crash
    with pytest.raises(KeyboardInterrupt):
        world.run()
    del world.send
    world.restart(SLO)
    first, again, _resolved = world.run().sent
    assert first == again


def test_what_could_not_be_sent_is_sent_later_in_order(world):
    world.send = fail
    world.run(until=110)
    del world.send
    assert world.run().story == ONCE


def test_an_alert_whose_objective_was_removed_resolves_and_says_so(world):
    world.run(until=40).restart()
    assert world.run(until=41).story == ONCE
    assert "objective was removed" in world.sent[1].description
    assert [alert.ending for alert in world.sent] == ["", "removed"]


def test_an_unreadable_store_is_an_alert_and_resolves_nothing(world):
    world.traffic(30 * MINUTE).run(until=40).store_is_down = True
    assert world.run(until=50).story == ["ObjectiveBreached fires"]
    assert world.run(until=20 * MINUTE, every=5).story[1:] == ["StoreUnreadable fires"]
    assert world.sent[1].description == "ClickHouse failed"
    world.store_is_down = False
    assert world.run(until=21 * MINUTE).story[2:] == ["ObjectiveBreached resolves", "StoreUnreadable resolves"]


def test_a_storm_is_bounded_and_grouped(tmp_path):
    world = World(tmp_path, "e2e p99 < 500ms by tenant for 10s")
    for tenant in range(30):
        world.traffic(40, bad=1, group=f"t{tenant}").traffic(120, group=f"t{tenant}")
    assert world.run(until=40, every=4).firing == {"ObjectiveBreached": MAX_OPEN, "AlertStorm": 1}
    assert world.run(every=4).firing == {}
    assert len(world.sent) == 2 * (MAX_OPEN + 1)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"version": 2}', '{"version": 1, "open": [1]}', "[" * 50])
def test_a_state_file_that_cannot_be_read_is_set_aside_and_alerts_go_on(world, text, caplog):
    (world.folder / FILE_NAME).write_text(text)
    world.restart(SLO)
    assert "cannot read" in caplog.text
    assert (world.folder / FILE_NAME).with_suffix(".unread").read_text() == text
    assert world.run(until=35).story == ONCE[:1]


def test_a_folder_that_cannot_be_written_stops_no_alert(tmp_path):
    (tmp_path / "file").touch()
    assert World(tmp_path / "file", SLO).traffic(30, bad=1).traffic(60).run().story == ONCE
