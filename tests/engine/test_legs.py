"""Prefill and decode apart: two real vLLM engines with NIXL, each with its own agent, behind real routers."""

import asyncio
import ipaddress
import statistics

import psutil
import pytest

from lab import faults, run
from lab.load import Call, play
from lab.pools import DECODE, PREFILL, Pools
from laggard.records.latency import measure
from laggard.records.rows import Request

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    flags = ["--max-num-batched-tokens", "512"]
    with Pools(tmp_path_factory.mktemp("pools"), small=True, prefill_flags=flags) as running:
        run.check(asyncio.run(play(running, run.background(0, 2, seconds=6))))
        yield running
    assert "not understood" not in running.log + running.prefill.log


def sent(pools, router, calls):
    pools.api = getattr(pools, router)
    return asyncio.run(play(pools, calls))


def verdicts(pools, results):
    """Once both legs of each are judged."""

    def judged():
        known = {row["id"] for row in pools.rows("verdicts") if row["prefill_own_ms"] is not None}
        return known.issuperset(each.id for each in results)

    pools.wait_until(judged)
    return [pools.client.get("request", id=each.id)["verdict"] for each in results]


@pytest.mark.parametrize("router", ["vllm_router", "router_without_ids"])
def test_each_call_is_one_request_that_lasts_as_long_as_its_client_saw(pools, router):
    results = sent(pools, router, [Call(n / 2, 100 + 20 * n, 30, router) for n in range(12)])
    for verdict in verdicts(pools, results):
        parts_ms = verdict["own_ms"] + sum(each["ms"] for each in verdict["causes"])
        assert parts_ms == pytest.approx(verdict["latency_ms"], abs=0.01)
        assert [(leg["leg"], leg["replica"]) for leg in verdict["legs"]] == [("prefill", PREFILL), ("decode", DECODE)]
    rows = [Request(**row) for row in pools.rows("requests") if row["tenant"] == router]
    client_ms = {each.id: each.e2e_ms for each in results}
    assert sorted((row.id, row.output_tokens) for row in rows) == sorted((name, 30) for name in client_ms)
    assert all((row.prefill_id == row.id) == (router == "vllm_router") for row in rows)
    ratio = statistics.median(measure(row)["e2e"] / client_ms[row.id] for row in rows)
    print(f"Behind {router}, end to end is {ratio:.1%} of the client's at the median")
    assert 0.95 <= ratio <= 1.05


def test_a_long_prompt_in_the_prefill_pool_is_named_and_leads_to_its_call(pools):
    long, victim = sent(pools, "router_without_ids", [Call(0, 3800, 2, "long"), Call(0.15, 20, 2, "short")])
    [verdict, _] = verdicts(pools, [victim, long])
    [culprit, *_] = next(each for each in verdict["causes"] if each["cause"] == "prefill_stall")["culprits"]
    assert (culprit["leg"], pools.client.get("request", id=culprit["request"])["id"]) == ("prefill", long.id)


def test_a_slow_router_and_a_slow_wire_are_told_apart(pools):
    held = sent(pools, "router_without_ids", [Call(0, 100, 3, "held", body={"between_legs_s": 1.5})])

    async def over_a_slow_link():
        slow = faults.slow_transfers(1500, 3)(pools)
        return (await asyncio.gather(play(pools, [Call(0.5, 100, 3, "slow")]), slow))[0]

    between, [wire, *_] = (each["causes"] for each in verdicts(pools, held + asyncio.run(over_a_slow_link())))
    assert (between[0]["cause"], wire["cause"], wire.get("subject")) == ("router", "kv_transfer", "wire")
    assert wire["ms"] >= 1400
    # On a busy machine the decode engine's front end stalls too, and that is taken out of the router's time.
    assert sum(each["ms"] for each in between if each["cause"] in ("router", "frontend_blocked")) >= 1400


def test_a_call_that_the_prefill_engine_refuses_is_one_failed_request(pools):
    [refused] = sent(pools, "router_without_ids", [Call(0, 5000, 3, "refused")])
    [row] = pools.wait_until(lambda: [row for row in pools.rows("requests") if row["tenant"] == "refused"])
    assert refused.error
    assert (row["outcome"], row["http_status"], row["prefill_replica"]) == ("failed", 400, PREFILL)


def test_all_listen_on_loopback_only(pools):
    roots = [psutil.Process(each.pid) for each in (pools.process, pools.prefill.process, *pools.routers.values())]
    processes = [each for root in roots for each in (root, *root.children(recursive=True))]
    sockets = [it for each in processes for it in each.net_connections() if it.status == psutil.CONN_LISTEN]
    addresses = {ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets}
    assert len(sockets) > 4
    assert [each for each in addresses if not each.is_loopback] == []
