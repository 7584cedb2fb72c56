"""Holds what the reader makes of real SGLang's spans against what the recorder saw of the same calls."""

import pytest

from laggard.records.groups import grouped
from laggard.records.latency import measure
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.otlp.from_protobuf import decode_protobuf
from laggard.sources.traces import read_trace


def read_exports(body):
    traces = grouped(decode_protobuf(body, 100_000).spans, lambda span: span.trace_id)
    return {row.id: row for spans in traces.values() for row in read_trace(spans, FlowRules()).requests}


def assert_alike(from_spans, recorded):
    assert {name: row.outcome for name, row in from_spans.items()} == {row.id: row.outcome for row in recorded}
    for truth in recorded:
        assert measure(from_spans[truth.id])["e2e"] == pytest.approx(measure(truth)["e2e"], abs=1000)
    for truth in (row for row in recorded if row.outcome == "completed"):
        row = from_spans[truth.id]
        counts = ("prompt_tokens", "output_tokens", "cached_tokens", "finish_reason")
        assert [getattr(row, name) for name in counts] == [getattr(truth, name) for name in counts]
        assert sum(row.gap_counts) == row.output_tokens - 1
        # Each takes its marks a few lines of code from the other's.
        ours, theirs = measure(row), measure(truth)
        for phase in ("prefill", "decode"):
            assert ours[phase] == pytest.approx(theirs[phase], abs=0.1 * theirs["e2e"])
