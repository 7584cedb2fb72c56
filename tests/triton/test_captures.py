"""Spans that the real Triton server sent, beside what its client measured. `capture.py` makes them."""

import json
import re

import numpy as np
import pytest

from tests.triton.capture import CAPTURED, CAPTURES
from tests.triton.server import BURST, DELAY_MS, ENSEMBLE, MEMBER_MS, WORK_MS

CLIENT_MS = json.loads((CAPTURES / "client_ms.json").read_text())


def path(model):
    return CAPTURES / f"{model}.jsonl.gz"


@pytest.fixture
def verdicts(cli):
    def of(*models):
        return [json.loads(line) for line in cli("explain", *map(path, models), "--all", "--json").out.splitlines()]

    return of


def charges(verdicts, cause):
    return [charge for verdict in verdicts for charge in verdict["causes"] if charge["cause"] == cause]


@pytest.mark.parametrize("model", CAPTURED)
def test_each_call_is_one_request_with_its_clients_latency_and_nothing_is_said_of_tokens(cli, model):
    report, client_ms = cli("report", path(model), "--json").json(), list(CLIENT_MS[model].values())
    assert report["requests"] == len(client_ms)
    assert report["latency_ms"]["e2e"]["p99"] == pytest.approx(np.percentile(client_ms, 99), rel=0.05)
    assert report["latency_ms"]["inference"]["p50"] >= WORK_MS
    said = cli("report", path(model)).out + cli("explain", path(model), "--slowest", 3).out
    assert re.findall(r"token|KV|prefill|--max-num|Start the engine", said) == []


@pytest.mark.parametrize("model", ["plain", ENSEMBLE])
def test_a_queue_gets_instances_and_dynamic_batching_for_the_model_that_has_it(cli, model):
    first = cli("report", path(model), "--json").json()["causes"][0]
    assert (first["cause"], first["share"] > 0.7) == ("queueing", True)
    assert re.search("instance_group.*dynamic_batching", first["advice"])
    assert first["advice"].endswith("the ensemble's model detect.") == (model == ENSEMBLE)


def test_a_wait_for_a_batch_to_fill_is_blamed_on_nobody_and_gets_the_delay(cli, verdicts):
    waits = charges(verdicts("delayed"), "queueing")
    assert [each["ms"] for each in waits] == pytest.approx([DELAY_MS] * len(CLIENT_MS["delayed"]), rel=0.1)
    assert not any(each.get("culprits") for each in waits)
    first = cli("report", path("delayed"), "--json").json()["causes"][0]
    assert (first["advice"].startswith("Lower max_queue_delay_microseconds"), first["overload"]) == (True, False)


def test_a_dynamic_batch_costs_each_member_what_the_others_add(verdicts):
    largest = max(charges(verdicts("batched"), "batch_size"), key=lambda charge: charge["ms"])
    assert MEMBER_MS * (BURST - 3) <= largest["ms"] <= MEMBER_MS * BURST
    assert [each["ms"] for each in largest["culprits"]] == pytest.approx([MEMBER_MS] * len(largest["culprits"]), 0.2)
    assert charges(verdicts("plain", ENSEMBLE, "delayed"), "batch_size") == []
