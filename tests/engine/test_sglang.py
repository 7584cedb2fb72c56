"""What is particular to real SGLang. `test_recording.py` has what it shares with vLLM."""

import gzip
import json
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.process import eventually
from lab.sglang import Sglang
from laggard.records.batches import expand
from laggard.records.rows import Request, Step, Verdict
from laggard.records.verdicts import charges_of
from tests.engine.calls import call, post
from tests.support.sglang_spans import assert_alike, read_exports
from tests.support.upstream import Upstream, response

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

TEXT = "/v1/completions"
CACHE_TOKENS, ADMIN_KEY = 1200, "admin"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    flags = [
        "--max-total-tokens",
        str(CACHE_TOKENS),
        "--schedule-conservativeness",
        "0.1",
        "--admin-api-key",
        ADMIN_KEY,
    ]
    flags += ["--max-running-requests", "8", "--chunked-prefill-size", "128", "--enable-metrics", "--enable-trace"]
    folder, env = tmp_path_factory.mktemp("sglang"), {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with Upstream() as tracing:
        tracing.replies(response(b""))
        flags += ["--otlp-traces-endpoint", f"{tracing.url}/v1/traces"]
        with Sglang(folder, flags=flags, env=env, scraped=True) as running:
            running.exports = tracing.requests
            yield running
    assert "not understood" not in running.log


def prompt(first, length):
    return {"prompt": list(range(first, first + length))}


def stored(engine, table, ids):
    def all_there():
        found = {row["id"]: row for row in engine.rows(table) if row["id"] in ids}
        return len(found) == len(ids) and found

    return eventually(all_there)


def charges(engine, request_id):
    [verdict] = stored(engine, "verdicts", [request_id]).values()
    return {charge["cause"]: charge for charge in charges_of(Verdict(**verdict))}


def tell(engine, route, body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
    asked = urllib.request.Request(engine.api + route, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(asked, timeout=60) as answer:
        return answer.read()


def test_its_own_warm_up_is_no_request_and_its_own_route_is_one(engine):
    answer = json.loads(tell(engine, "/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 3}}))
    stored(engine, "requests", [answer["meta_info"]["id"]])
    [row] = engine.rows("requests")
    assert (row["route"], row["output_tokens"]) == ("/generate", answer["meta_info"]["completion_tokens"])


def test_a_long_prompt_stalls_a_request_that_is_in_none_of_its_steps(engine, cli):
    body = prompt(100, 10) | {"rid": "victim", "user": "stalled", "stream": True, "max_tokens": 120}
    victim = post(engine, TEXT, body).getresponse()
    victim.readline()
    call(engine, TEXT, prompt(1000, 1000) | {"rid": "long", "max_tokens": 1})
    victim.read()

    stall = charges(engine, "victim")["prefill_stall"]
    batches = [(step, batch) for step, batch in expand(Step(**row) for row in engine.rows("steps")) if "long" in batch]
    assert [list(batch) for _, batch in batches] == [["long"]] * 8
    assert stall["culprits"][0]["request"] == "long"
    report = cli("report", engine.url, "--only", "tenant=stalled").out
    assert "--chunked-prefill-size (now 128)" in " ".join(report.split())


def test_a_retraction_is_a_preemption(engine):
    ids = [f"hog{n}" for n in range(4)]
    bodies = [prompt(2000 + 300 * n, 250) | {"rid": name, "max_tokens": 80} for n, name in enumerate(ids)]
    with ThreadPoolExecutor(len(ids)) as pool:
        list(pool.map(lambda body: call(engine, TEXT, body | {"ignore_eos": False}), bodies))

    rows = stored(engine, "requests", ids)
    retractions = sum(map(int, re.findall(r"#retracted_reqs: (\d+)", engine.log)))
    assert 0 < retractions == sum(row["preemptions"] for row in rows.values())
    assert all(("preemption" in charges(engine, name)) == bool(row["preemptions"]) for name, row in rows.items())
    counts = eventually(lambda: (all_ := [row["preemptions_total"] for row in engine.rows("gauges")])[-1] and all_)
    assert (counts[0], counts[-1]) == (0, retractions)


def test_a_wait_for_a_grammar_is_named(engine):
    fields = {f"field{n}": {"type": "string", "pattern": f"^[a-z]{{1,{n + 5}}}$"} for n in range(30)}
    schema = json.dumps({"type": "object", "properties": fields, "required": list(fields)})
    call(engine, TEXT, {"prompt": "a", "rid": "grammar", "json_schema": schema, "max_tokens": 2})
    subject = charges(engine, "grammar")["grammar_compile"]["subject"]
    assert {(row["kind"], row["subject"]) for row in engine.rows("waits")} == {("grammar", subject)}


def test_a_pause_is_named_for_those_that_run_and_those_that_arrive(engine):
    running = post(engine, TEXT, prompt(100, 5) | {"rid": "ran", "stream": True, "max_tokens": 30}).getresponse()
    running.readline()
    tell(engine, "/pause_generation", {"mode": "in_place"})
    arriving = post(engine, TEXT, prompt(200, 5) | {"rid": "came"})
    time.sleep(2)
    tell(engine, "/continue_generation", {})
    running.read(), arriving.getresponse().read()
    assert all(charges(engine, name)["engine_paused"]["ms"] > 1000 for name in ("ran", "came"))


def test_its_spans_say_what_the_recorder_saw_and_join_its_rows(engine, tmp_path):
    """The files in `tmp_path` are those of `tests/sources/captures`."""
    time.sleep(1)  # For earlier spans to be sent.
    engine.exports.clear()
    call(engine, TEXT, prompt(100, 200) | {"rid": "whole", "max_tokens": 4})
    call(engine, TEXT, prompt(100, 210) | {"rid": "streamed", "stream": True, "max_tokens": 4})
    call(engine, TEXT, prompt(400, 5) | {"rid": "abandoned", "stream": True, "max_tokens": 500}, hang_up_after=2)
    recorded = stored(engine, "requests", ["whole", "streamed", "abandoned"])
    exports = b"".join(asked.body for asked in engine.exports)  # Protobuf messages join up so.
    (tmp_path / "sglang.otlp.gz").write_bytes(gzip.compress(exports))
    (tmp_path / "sglang.requests.json").write_text(json.dumps(list(recorded.values())))
    with urllib.request.urlopen(f"{engine.api}/metrics") as page:
        (tmp_path / "sglang.metrics.gz").write_bytes(gzip.compress(page.read()))
    assert_alike(read_exports(exports), [Request(**row) for row in recorded.values()])

    sent = urllib.request.Request(f"{engine.url}/v1/traces", exports, {"Content-Type": "application/x-protobuf"})
    urllib.request.urlopen(sent).close()
    eventually(lambda: all("spans" in row["sources"] for row in stored(engine, "requests", recorded).values()))
    assert sum(row["id"] in recorded for row in engine.rows("requests")) == len(recorded)
