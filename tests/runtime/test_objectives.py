import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.records.latency import METRICS
from laggard.records.objectives import burn_rules
from laggard.records.selection import Selection
from laggard.runtime.config.objectives import parse_objective

S = 10**9


def test_every_part_is_read():
    objective = parse_objective("e2e p99.9 < 150ms over 30d where model=chat shape=512x128 label.v=2 by tenant")
    assert (objective.metric, objective.level, objective.allowed, objective.limit) == ("e2e", 0.999, 0.001, 150)
    assert (objective.for_ns, objective.over_ns, objective.by) == (None, 30 * 86400 * S, "tenant")
    assert objective.selection == Selection(model="chat", shape=(512, 128), labels=(("v", "2"),))
    assert parse_objective("ttft p99 < 500ms").for_ns == 300 * S


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("  TTFT  P99<0.5 S ", "ttft p99 < 500ms"),
        ("p999 end-to-end ≤ 1500 ms OVER 4 weeks", "e2e p99.9 <= 1.5s over 28d"),
        ("gaps median < 200us for 120 seconds", "itl p50 < 0.2ms for 2m"),
        ("latency_p95<1m", "e2e p95 < 60s"),
        ("e2e p99 / p50 < 5x for 90s", "e2e p99/p50 < 5 for 90s"),
        ("flow.finalization p90 < 2s by Route", "flow.finalisation p90 < 2s by route"),
        (
            "max gap p99 < 1s by model where tenant = 'by Co' and Route=/v1/a=b, replica=over for 1h",
            'max_gap p99 < 1s for 1h where replica=over route="/v1/a=b" tenant="by Co" by model',
        ),
    ],
)
def test_spellings_come_to_one(written, text):
    assert parse_objective(written).text == text


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("", "no <"),
        ("ttft p99 > 1s", "no <"),
        ("ttft < 1s", "no percentile"),
        ("p99 < 1s", "no metric"),
        ("tft p99 < 1s", "did you mean ttft"),
        ("ttft p100 < 1s", "between p0 and p100"),
        ("ttft p99 < 500 for 5m", "units"),
        ("ttft p99 < 1,500ms", "units"),
        ("ttft p99 < 0ms", "above 0"),
        ("ttft p99 < -1s", "above 0"),
        ("e2e p50/p99 < 5", "ratio"),
        ("e2e p99/p50 < 5ms", "plain number"),
        ("ttft p99 < 1s for 5m over 30d", "two objectives"),
        ("ttft p99 < 1s over 900d", "1m to 400d"),
        ("ttft p99 < 1s where modle=a", "did you mean model"),
        ("ttft p99 < 1s where model=a model=b", "one value"),
        ('ttft p99 < 1s where model=""', "one value"),
        ("ttft p99 < 1s where shape=3x3", "not a shape"),
        ("ttft p99 < 1s by model, route", "one key"),
        ("ttft p99 < 1s\nplease", "is not for, over, where or by"),
        ("flow p99 < 1s by model", "only by its route"),
        ("x" * 10**6, "over 1,000 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_one_gets_its_place_the_cause_and_an_example_that_works(written, cause):
    with pytest.raises(LaggardError, match=cause) as raised:
        parse_objective(written, "a.toml, line 3")
    message = str(raised.value)
    assert message.startswith("a.toml, line 3: ")
    assert "\n" not in message
    parse_objective(message.rpartition("write it like ")[2].strip("'"))


PRINTABLE = st.text(st.sampled_from("ab\"'= ,<by.é"), min_size=1, max_size=8).map(lambda text: text.replace('"', '""'))
CLAUSES = st.tuples(
    st.sampled_from(["", "for 90 s", "for 1.5h", "over 36h", "over 2w"]),
    st.tuples(PRINTABLE, PRINTABLE, PRINTABLE).map(lambda texts: 'where tenant="{}" "label.{}"="{}"'.format(*texts)),
    st.sampled_from(["", "by shape", "by label.Version"]),
).flatmap(st.permutations)


@given(
    st.sampled_from(METRICS),
    st.decimals("0.01", "99.9999", places=4),
    st.decimals("0.001", 1000, places=3),
    st.sampled_from(["us", "ms", "s", "m"]),
    CLAUSES,
)
def test_the_text_parses_back_to_the_same_objective(metric, percent, limit, unit, clauses):
    objective = parse_objective(f"{metric} p{percent} < {limit}{unit} {' '.join(clauses)}")
    assert parse_objective(objective.text) == objective


@given(
    st.lists(st.sampled_from([*"<=/'\",. \n٣", "ttft", " p99", "p50", "< 1s ", "5", " for ", "where ", "by ", "model"]))
)
def test_nothing_but_a_plain_error_comes_of_a_jumble(pieces):
    for start in ("", "ttft p99 < 1s "):
        with contextlib.suppress(LaggardError):
            parse_objective(start + "".join(pieces))


def test_burn_windows_are_the_usual_ones_for_30_days_and_scale_with_the_window():
    def rules(text):
        return [(r.long_ns // S, r.short_ns // S, r.rate, r.severity) for r in burn_rules(parse_objective(text))]

    usual = [(3600, 300, 14.4, "page"), (21600, 1800, 6, "page"), (259200, 21600, 1, "ticket")]
    assert rules("e2e p99.9 < 1s over 30d") == usual
    assert rules("e2e p99.9 < 1s over 15d")[0] == (1800, 150, 14.4, "page")
    assert rules("e2e p99.9 < 1s for 5m") == []


@pytest.mark.parametrize("level", ["p50", "p80", "p90", "p93", "p95"])
def test_every_burn_rate_can_be_reached(level):
    objective = parse_objective(f"e2e {level} < 1s over 30d")
    assert all(1 <= rule.rate < 1 / objective.allowed for rule in burn_rules(objective))
