"""Real recordings of two vLLM engines with NIXL, behind vllm-router: `make lab ARGS="--only pools"`."""

import gzip
import json
import shutil
import statistics
from pathlib import Path

import pytest

from lab.matrix import Matrix
from laggard.files.recording.read import read_recordings
from laggard.records.latency import measure
from laggard.records.rows import NO_DECODE_LEG
from laggard.records.verdicts import charges_of
from laggard.reports.slow import in_context
from tests.support.collecting import join_all, judge_all, rows, send

RECORDINGS = Path(__file__).with_name("pools")
LONG_PROMPT, SLOW_TRANSFER = RECORDINGS / "prefill_pool_long_prompt", RECORDINGS / "slow_transfer"


def lines(folder, table):
    return list(map(json.loads, gzip.decompress((folder / f"{table}.jsonl.gz").read_bytes()).splitlines()))


def decode_leg(line):
    """As the decode engine told it, and under an id that its prefill leg does not have."""
    own = {key: value for key, value in line.items() if not key.startswith(("prefill_", "client_", "decode_"))}
    return own | {"arrival": line["decode_start"], "leg": "decode", "id": f"other-{line['id'][-12:]}"}


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """What each engine would have exported from a collector of its own."""
    root, calls = tmp_path_factory.mktemp("apart"), lines(LONG_PROMPT, "requests")
    engine_ids = {line["id"]: line["engine_id"] for line in calls}
    for replica in ("prefill-0", "decode-0"):
        (root / replica).mkdir()
        shutil.copy(LONG_PROMPT / "meta.json", root / replica)
        for table in ("requests", "legs", "steps", "ranks", "waits", "processes"):
            own = [line for line in lines(LONG_PROMPT, table) if line["replica"] == replica]
            text = "\n".join(map(json.dumps, map(decode_leg, own) if table == "requests" else own))
            for name, engine_id in engine_ids.items() if table in ("steps", "waits") else ():
                text = text.replace(f'"{name}"', f'"{engine_id}"')
            (root / replica / f"{table}.jsonl").write_text(text)
    return root / "prefill-0", root / "decode-0"


@pytest.mark.parametrize(("folder", "place"), [(LONG_PROMPT, "prefill"), (SLOW_TRANSFER, "transfer")])
def test_the_fault_is_named_with_the_place_that_makes_the_tail(cli, folder, place):
    (matrix := Matrix()).add(folder)
    assert len(matrix.marks["right cause"]) >= 4
    assert min(matrix.figure(name) for name in ("right cause", "right culprit", "verdicts that add up")) == 1
    report = cli("report", folder, "--only", "tenant=acme", "--json").json()  # The long prompts are another's.
    assert report["tail"]["pools"]["ttft"]["makes_the_tail"] == place
    assert {"prefill": "The prefill pool makes", "transfer": "The KV transfer makes"}[place] in report["summary"]


def test_legs_that_share_no_id_join_and_last_as_long_as_the_client_saw(apart):
    client_ms = {
        line["leg_key"]: (line["client_done"] - line["client_send"]) / 1e6 for line in lines(LONG_PROMPT, "requests")
    }
    calls = read_recordings(apart).requests
    assert sorted(call.leg_key for call in calls) == sorted(client_ms)
    assert 0.95 <= statistics.median(measure(call)["e2e"] / client_ms[call.leg_key] for call in calls) <= 1


def test_a_report_on_one_pool_says_what_it_lacks(cli, apart):
    prefill, decode = (cli("report", folder, "--json").json() for folder in apart)
    assert prefill["requests"] == 0
    assert any(line.startswith("Any decode engine that is not recorded") for line in prefill["not_visible"])
    assert any(line.startswith("The prefill leg of") for line in decode["not_visible"])
    assert "only its decode leg" in cli("explain", apart[1], "--slowest", 1, "--json").json()["story"]


def test_a_collector_joins_them_and_the_page_has_the_culprit_in_the_prefill_legs_batch(database, apart, cli):
    for folder in reversed(apart):
        tables = dict(read_recordings([folder]).tables())
        send(database, *tables.pop("requests"), *tables.pop("legs"), **tables)
        join_all(database)
    judge_all(database)
    calls = {each.id: each for each in rows(database) if each.finish_reason != NO_DECODE_LEG}
    assert list(calls.values()) == read_recordings(apart).requests
    stalled = (each for each in rows(database, "verdicts") if each.causes[:1] == ["prefill_stall"])
    victim = max(stalled, key=lambda each: each.cause_ms[0])
    [culprit, *_] = charges_of(victim)[0]["culprits"]
    page = in_context(database, calls[victim.id])
    assert [(leg["leg"], leg["replica"]) for leg in page["legs"]] == [("prefill", "prefill-0"), ("decode", "decode-0")]
    assert page["prefill_batch"]["members"][1]["id"] == culprit["request"]
    assert page["prefill_batch"]["from_steps"] and page["batch"]["from_steps"]
    assert cli("explain", *apart, "--id", culprit["request"], "--json").json()["tenant"] == "dune"


def test_no_pool_is_named_for_a_tail_of_requests_that_are_just_the_largest(cli):
    pools = cli("report", LONG_PROMPT, "--json").json()["tail"]["pools"]
    assert [each["makes_the_tail"] for each in pools.values()] == [None, None]
