"""One function for each parser. It takes any bytes, and may raise only `LaggardError`.

What a parser lets through goes on to the code behind it, since a row that is accepted and cannot be stored or
diagnosed would hold up all the others.
"""

import contextlib
import gzip
import json
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httptools
import msgspec

from laggard.agent.source import RequestCounter
from laggard.agent.spool import Spool
from laggard.alerts.incidents import FILE_NAME, StateFile
from laggard.alerts.webhooks.outbox import Queue
from laggard.alerts.webhooks.post import FORMATS, Attempt
from laggard.cli.baselines import read_baseline
from laggard.diagnosis import diagnose, story
from laggard.errors import LaggardError
from laggard.files.file import Options
from laggard.files.inputs import open_inputs
from laggard.files.load import blocks
from laggard.proxy import messages
from laggard.proxy.dialects import Answer
from laggard.proxy.readers import Allowance, JsonResponseReader, RequestReader, StreamReader
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import Gauge, Records
from laggard.records.summary import TimeRange
from laggard.reports.comparing.verdict import compare
from laggard.reports.of_files import own_figures
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from laggard.runtime import codec
from laggard.runtime.config.flow_rules import FlowRules
from laggard.runtime.config.loading import load_settings
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.receivers import parse_receiver
from laggard.sources.join.records import join_records
from laggard.sources.otlp.from_json import decode_json
from laggard.sources.otlp.from_protobuf import decode_protobuf
from laggard.sources.scrape.page import read_page
from laggard.sources.traces import read_trace
from laggard.store.write import arrow_table
from tests.formats.scene import RECEIVER, T0
from tests.fuzz import seeds
from tests.support import spans
from tests.support.spools import oldest_alone
from tests.support.wire_reader import read_wire

FINDINGS = Path(__file__).parent / "findings"  # Inputs that once failed, each named TARGET-WHAT.
_RULES = FlowRules()


@contextlib.contextmanager
def _folder(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        yield Path(folder)


def _files_in(data):
    parts = (part.partition(b"\n") for part in data.split(seeds.NEXT))
    return {name.decode(): rest for name, _, rest in parts if re.fullmatch(rb"\w[\w.-]{0,99}", name)}


def _shipped(records):
    return codec.unpack(codec.pack(codec.Batch("fuzz", 1, records)))


def _store(records):
    for name, rows in records.tables():
        if rows:
            arrow_table(name, rows)


def _report(records):
    records.verdicts = list(diagnose(records, records.requests))
    report = build_report(summarize(records, TimeRange()))
    json.dumps([report, *map(story.explain, records.verdicts)], allow_nan=False)


def wire(data):
    _store(_shipped(read_wire(data)).records)


def batch(data):
    """JSON stands for the same in MessagePack, which edits of text cannot keep valid."""
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        data = msgspec.msgpack.encode(json.loads(data))
    records = codec.unpack(zlib.compress(data, 0)).records
    _store(records)
    _report(records)


def spool(data):
    """Whatever the files hold, the spool can thin them, give them up, and go on taking batches."""
    with _folder(_files_in(data)) as folder:
        opened = Spool(folder, 4096 * (len(data) % 4 + 1))
        RequestCounter(opened.tallies).settled(())
        opened.add(Records(), {}, T0)
        opened.refused(oldest_alone(opened)[0])
        opened.add(Records(gauges=[Gauge(T0)]), {}, T0)
        while oldest := oldest_alone(opened):
            opened.shipped(oldest[0])
            last = oldest[1]
        assert opened.bytes == 0
        assert codec.unpack(last).sender


def proxy(data):
    """However the bytes are split between reads, the same is forwarded and the same is understood."""
    request, _, response = data.partition(seeds.NEXT)
    assert _proxied(request, response, len(data) + 1) == _proxied(request, response, len(data) % 61 + 1)


def _proxied(request, response, size):
    def message(data, parser, head_type, body_of):
        reader = messages.HeadReader(parser)
        pieces = (data[at : at + size] for at in range(0, len(data), size))
        for raw, rest in map(reader.feed, pieces):
            if raw:
                body = body_of(head := head_type(raw))
                head.for_next_hop(head.first_line, {})
                return head, [body.feed(piece) for piece in (rest, *pieces) if not body.done]
        raise messages.BadMessage("it is cut off")

    try:
        asking, sent = message(request, httptools.HttpRequestParser, messages.RequestHead, messages.request_body)
        head, got = message(
            response,
            httptools.HttpResponseParser,
            messages.ResponseHead,
            lambda h: messages.response_body(h, asking.method),
        )
    except messages.BadMessage:
        return None
    allowance, answer = Allowance(), Answer()
    asked = RequestReader(asking, allowance)
    asked.feed(b"".join(payload for _, payload, _ in sent), last=True)
    streams = "event-stream" in head.text(b"content-type")
    said = (StreamReader if streams else JsonResponseReader)(head, allowance, answer)
    outputs = sum(said.feed(payload) for _, payload, _ in got) + said.finish()
    asked.release()
    said.release()
    assert allowance.left == Allowance().left
    understood = said.unread or (outputs, answer.id, answer.finish_reason, answer.prompt_tokens, answer.output_tokens)
    return b"".join(piece[0] for piece in sent + got), asked.asked.limit, understood


def _spans(export):
    traces = defaultdict(list)
    for span in export.spans:
        traces[span.trace_id].append(span)
    for trace in traces.values():
        records = read_trace(trace, _RULES)
        join_records(records)
        _store(_shipped(records).records)


def otlp_json(data):
    _spans(decode_json(data, 1000))


def otlp_protobuf(data):
    _spans(decode_protobuf(data, 1000))


def metrics(data):
    page = read_page(data.decode(errors="replace"), T0)
    assert _shipped(Records(gauges=[page.gauge] if page.gauge else [], gpus=page.gpus)).rejected == []


def _source(path):
    with open_inputs({str(path): Options()}, lambda _: None) as inputs:
        for block in blocks(inputs, lambda _: None):
            _store(_shipped(block.rows.records).records)
            _report(block.rows.records)


def file(data):
    with _folder({"file": data}) as folder:
        _source(folder / "file")


def tool_file(data):
    with _folder({"file": data}) as folder:
        try:
            _source(folder / "file")
        except OnlySummary as summary:
            if not summary.runs:
                raise
            answers = [own_figures.report_on(summary), own_figures.comparison_of(summary, summary)]
            checked = own_figures.check_of(summary, [parse_objective("e2e p99/p50 < 3")])
            json.dumps([*answers, checked, own_figures.finding_on(summary)], allow_nan=False)


def recording(data):
    with _folder(_files_in(data)) as folder:
        _source(folder)


def baseline(data):
    with _folder({"pinned": gzip.compress(data, 0)}) as folder:
        timings = read_baseline(folder / "pinned")
    json.dumps(compare(timings, timings), allow_nan=False)


def config(data):
    with _folder({"laggard.toml": data}) as folder:
        settings = load_settings({}, str(folder / "laggard.toml"))
    # They must reach a child process, and name files.
    assert all("\0" not in value and value.encode() is not None for value in settings.as_environment().values())
    assert settings.socket_path.is_absolute()


def objective(data):
    parsed = parse_objective(data.decode(errors="replace"))
    assert parse_objective(parsed.text) == parsed


def alert_files(data):
    def post(alert, now_ns):
        json.dumps([each.body(alert, now_ns) for each in FORMATS.values()])
        return Attempt("HTTP 503", again=True)

    receiver = parse_receiver(RECEIVER)
    with _folder({FILE_NAME: data, f"outbox-{receiver.key}.json": data}) as folder:
        StateFile(folder).load()
        queue = Queue(receiver, folder, post)
        while queue.deliver_next(T0):
            pass


class Target(NamedTuple):
    read: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]

    def __call__(self, data):
        with contextlib.suppress(LaggardError):
            self.read(data)


TARGETS = {
    "wire": Target(wire, lambda: seeds.stored("wire", "lines")),
    "batch": Target(batch, seeds.batches),
    "spool": Target(spool, lambda: seeds.folders("spool", lambda path: (path.name.encode(), path.read_bytes()))),
    "proxy": Target(proxy, seeds.calls),
    "otlp_json": Target(otlp_json, lambda: list(map(spans.as_json, seeds.exports()))),
    "otlp_protobuf": Target(otlp_protobuf, lambda: list(map(spans.as_protobuf, seeds.exports()))),
    "metrics": Target(metrics, lambda: seeds.PAGES),
    "results": Target(file, seeds.results),
    "tools": Target(tool_file, seeds.tools),
    "logs": Target(file, lambda: seeds.LOGS),
    "recording": Target(recording, seeds.recordings),
    "baseline": Target(baseline, lambda: list(map(gzip.decompress, seeds.stored("baseline", "*.baseline")))),
    "config": Target(config, lambda: seeds.stored("config", "*.toml")),
    "objective": Target(objective, seeds.objectives),
    "alert_files": Target(alert_files, lambda: seeds.stored("incidents", "*.json") + seeds.stored("outbox", "*.json")),
}
