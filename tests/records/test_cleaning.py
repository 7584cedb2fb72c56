import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.records.cleaning import clean_address, clean_id, clean_name, clean_rows, clean_tenant
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Records, Request, Verdict
from laggard.records.selection import Selection
from laggard.records.verdicts import charges_of
from laggard.runtime import codec
from laggard.sdk.labels import label
from tests.support.batches import pack_by_row

CLEANERS = (clean_name, clean_tenant, clean_address, clean_id)
LEAKY = "https://u:PASS@h/m?key=PASS"
PSEUDONYM = "user-71d4f55f72fa"


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        (LEAKY, "https://h/m"),
        ("HTTPS://PASS@h", "HTTPS://h"),
        ("git+ssh://PASS@example.com/m", "git+ssh://example.com/m"),
        ("redis://:PASS@h", "redis://h"),
        ("https://ann@example.com:PASS@h:8000/m@rev", "https://h:8000/m@rev"),
        ("s3://id:PA/SS PASS@bucket/m", "s3://bucket/m"),
        ("https://u:P?A#PASS@h/m", "https://h/m"),
        ("https://h/m#access_token=PASS", "https://h/m"),
        ("https://h/m;key=PASS", "https://h/m"),
        ("https%3A%2F%2Fu%3APASS%40h%2Fm%3Fkey%3DPASS", "https://h/m"),
        ("https://h/m?PASS", "https://h/m"),
        ("openai/https://gate/https://u:PASS@h/m", "openai/https://gate/https://h/m"),
        ("u:PASS@h/m?key=PASS", "h/m"),
        ("POST u:PASS@10.0.0.1", "POST 10.0.0.1"),
        ("m?api-key=PASS", "m"),
    ],
)
def test_a_login_and_a_query_go(name, kept):
    assert clean_name(name) == kept
    assert clean_tenant(name) == kept


@pytest.mark.parametrize(
    "name",
    [
        "org/model@rev",
        "host@10.0.0.1:8000",
        "host/2@[::1]:8000",
        "what?",
        "claude-3-5-sonnet@20240620",
        "org/model@v1.2",
        "ft:gpt-4o:acme::9xK2",
        "s3://bucket/model@rev",
        "hf://gpt2@main",
        "http://[::1]:8000/m@rev",
        "ollama://llama3:8b",
        "docker://vllm:latest@sha256:abc1",
        "models:/name@champion",
        "https://h/m#v2",
    ],
)
def test_an_ordinary_name_stays(name):
    for clean in CLEANERS:
        assert clean(name) == name, clean


@pytest.mark.parametrize("name", ["llama3:8b@sha256:abc1", "llama3:8b@q4", "who? me"])
def test_an_ordinary_name_that_no_route_has_stays(name):
    assert clean_name(name) == name


@pytest.mark.parametrize(
    "name",
    [
        f"https://u:{'PASS' * 200}@{'h' * 40}/m",
        f"https://{'PASS' * 200}@{'h' * 40}",
        f"https://h/{'m' * 300}?k={'PASS' * 9}",
    ],
    ids=["password", "token", "query"],
)
def test_a_name_that_was_cut_short_keeps_no_part_of_a_key(name):
    for clean in CLEANERS:
        assert "PASS" not in clean(label(name))
        assert "PASS" not in clean(name[:MAX_LABEL_CHARS])


def test_an_address_has_one_pseudonym_for_good():
    assert clean_tenant("ann@example.com") == clean_tenant(" Ann@Example.COM") == PSEUDONYM
    others = [clean_tenant(each) for each in ("Ann <ann@example.com>", "user:ann@example.com", "user:bob@example.com")]
    assert len(set(others)) == 3
    assert all(each.startswith("user-") for each in others)


def test_ids_that_differ_only_in_their_query_stay_apart_and_keep_what_joins_them():
    one, other = clean_id(f"{LEAKY}a"), clean_id(f"{LEAKY}b")
    assert one != other
    assert clean_id(f"cmpl-{LEAKY}a-0") == f"cmpl-{one}-0"
    assert len(clean_id(f"https://h/{'m' * 240}?a")) <= MAX_LABEL_CHARS


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from(["https://", "s3://", "h.io", "x" * 130, *"://@@?#=… ab1[]"]), max_size=14).map("".join)
)
def test_cleaning_twice_changes_nothing_more(text):
    text = text[:MAX_LABEL_CHARS]
    for clean in CLEANERS:
        assert clean(clean(text)) == clean(text)
        assert len(clean(text)) <= MAX_LABEL_CHARS


def leaky_row(row_type):
    by_type = {str: LEAKY, list[str]: [LEAKY], dict[str, str]: {LEAKY: LEAKY}, int: 1, float: 1.0}
    fields = [each for each in dataclasses.fields(row_type) if each.name != "not_visible"]
    return row_type(**{each.name: by_type[each.type] for each in fields if each.type in by_type})


@pytest.mark.parametrize("table", TABLES)
def test_every_text_of_every_row_is_cleaned(table):
    rows = [leaky_row(TABLES[table].row)]
    clean_rows(rows)
    assert "https://h/m" in repr(rows)
    assert "PASS" not in repr(rows)


def test_an_older_agents_batch_is_cleaned_with_the_culprits_of_its_verdicts():
    culprits = [{"request": LEAKY, "tenant": "ann@example.com"}, {"replica": LEAKY}]
    detail = [
        {"cause": "queueing", "ms": 1, "culprits": culprits, "behind": {"cause": "x", "ms": 1, "culprits": culprits}}
    ]
    escaped = json.dumps(detail).replace("@", "\\u0040").replace("?", "\\u003f").replace("/", "\\/")
    verdict = Verdict(LEAKY, 2, 1, 1.0, 0.0, ["queueing"], [1.0], [0.0], [0.0])
    verdict = dataclasses.asdict(verdict) | {"culprits": [LEAKY], "detail": escaped}
    sent = Records([Request(LEAKY, 1, 2, tenant="ann@example.com")], [verdict])
    records = codec.unpack(pack_by_row(codec.Batch("old", 1, sent))).records
    [request], [verdict] = records.requests, records.verdicts
    assert verdict.id == verdict.culprit_name[0] == request.id
    [charge] = charges_of(verdict)
    assert charge["culprits"] == [
        {"request": request.id, "tenant": PSEUDONYM, "prompt_tokens": None, "ms": 0},
        {"replica": request.id, "ms": 0},
    ]
    assert charge["behind"]["culprits"] == charge["culprits"]


def test_a_filter_finds_the_pseudonym_and_the_address_in_older_rows():
    chosen = Selection(tenant="ann@example.com")
    tenants = [PSEUDONYM, "ann@example.com", "bob@example.com", ""]
    assert [each for each in tenants if chosen.holds(Request("r", 0, 1, tenant=each))] == tenants[:2]
