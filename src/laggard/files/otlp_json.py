"""Reads OTLP JSON: one export, a list of them, or one a line as the OpenTelemetry Collector writes them."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import json_values
from laggard.sources.engines.base import RequestSpans
from laggard.sources.engines.table import ENGINES
from laggard.sources.otlp.export import BadExport
from laggard.sources.otlp.from_json import read_json
from laggard.sources.spans import Kind, Span

_EXPORT_KEY = re.compile(r"resource_?(spans|metrics|logs)", re.IGNORECASE)
_EXPORT = re.compile(rf'"{_EXPORT_KEY.pattern}"\s*:\s*\[', re.IGNORECASE)


def _recognises(file: File) -> bool:
    return file.head.lstrip().startswith(("{", "[")) and bool(_EXPORT.search(file.head))


def _read(file: File) -> Iterator[Row]:
    others: Counter[str] = Counter()
    spans, of_a_model = 0, False
    for line, document in _documents(file):
        if (signal := _signal(document)) in ("metrics", "logs"):
            others[signal] += 1
            continue
        try:
            if document and not signal:
                raise BadExport("not an OTLP export; put each kind of record in a file of its own")
            export = read_json(document)
        except BadExport as error:
            raise file.refusal(str(error), line) from None
        for why in export.rejected.elements():
            file.skip(f"line {line}", why)
        spans += len(export.spans)
        of_a_model = of_a_model or any(map(_may_be_of_a_model, export.spans))
        yield from export.spans
    if not of_a_model:
        raise file.refusal(_why_nothing(file, spans, others))
    file.notes += [f"Left out exports of {signal}: {count:,}." for signal, count in others.items()]


def _documents(file: File) -> Iterator[tuple[int, Any]]:
    for line, value in json_values(file):
        yield from ((line, document) for document in (value if isinstance(value, list) else [value]))


def _signal(document: Any) -> str:
    keys = map(_EXPORT_KEY.fullmatch, document if isinstance(document, dict) else ())
    return next((key[1].lower() for key in keys if key), "")


def _may_be_of_a_model(span: Span) -> bool:
    """An application's outgoing call counts, since the engine's side of it may be in another file."""
    if span.kind == Kind.CLIENT or any(key.startswith(("gen_ai.", "llm.")) for key in span.attributes):
        return True
    return any(engine.is_root(RequestSpans(span, [], None)) for engine in ENGINES)


def _why_nothing(file: File, spans: int, others: Counter[str]) -> str:
    if file.skipped:
        why, count = file.skipped.most_common(1)[0]
        return f"no valid span of a model's request: {count:,} left out, from {file.first_skipped[why]}, because {why}"
    if others and not spans:
        return f"an OTLP export of {' and '.join(others)}, which holds no requests; give an export of traces"
    return (
        f"no request to a model among its spans ({spans:,}); "
        "turn on the engine's tracing, as with vLLM's --otlp-traces-endpoint, and send it some requests"
    )


READER = Reader("OTLP JSON", _recognises, _read)
