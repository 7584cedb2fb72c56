"""The real Triton server sends its spans to a real collector. `make test-triton` installs it and runs this."""

import numpy as np
import pytest

from lab.process import Laggard, free_port
from tests.triton.server import ENSEMBLE, play, triton

pytestmark = [pytest.mark.engine, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """By model: the client's milliseconds and Laggard's report. With them, the alerts and the scrapes."""
    folder, metrics_port, found = tmp_path_factory.mktemp("triton"), free_port(), {}
    with Laggard(folder, "up", "--scrape", f"http://127.0.0.1:{metrics_port}/metrics") as laggard:
        laggard.wait_for_log("laggard: up.")
        with triton(folder, f"{laggard.url}/v1/traces", metrics_port) as url:
            client_ms = {model: play(url, model) for model in ("plain", "instances", "batched", "delayed", ENSEMBLE)}
            laggard.wait_until(lambda: len(laggard.rows("verdicts")) == sum(map(len, client_ms.values())))
        for model, own in client_ms.items():
            found[model] = list(own.values()), laggard.client.get("report", model=model)
        return found, laggard.rows("gauges")


def p99_ms(played, model):
    return np.percentile(played[0][model][0], 99)


def test_each_call_is_one_request_and_p99_is_the_clients(played):
    for model, (client_ms, report) in played[0].items():
        seen_ms = report["latency_ms"]["e2e"]["p99"]
        print(f"{model}: P99 is {seen_ms:.0f} ms, and {p99_ms(played, model):.0f} ms at the client")
        assert report["requests"] == len(client_ms)
        assert seen_ms == pytest.approx(p99_ms(played, model), rel=0.1)


@pytest.mark.parametrize(
    ("model", "advised", "mended"),
    [
        ("plain", "instance_group", "instances"),
        ("plain", "dynamic_batching", "batched"),
        ("delayed", "Lower max_queue_delay_microseconds", "batched"),
    ],
)
def test_doing_as_advised_shortens_the_tail(played, model, advised, mended):
    first = played[0][model][1]["causes"][0]
    assert (first["cause"], advised in first["advice"]) == ("queueing", True)
    assert p99_ms(played, mended) < 0.8 * p99_ms(played, model)


def test_an_ensembles_advice_names_the_model_that_queues(played):
    assert played[0][ENSEMBLE][1]["causes"][0]["advice"].endswith("the ensemble's model detect.")


def test_its_metrics_give_its_name_and_its_queue(played):
    assert {gauge["engine"] for gauge in played[1]} == {"triton"}
    assert all(gauge["waiting"] is not None for gauge in played[1])
