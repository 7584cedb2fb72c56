"""The version of each format today, and where the samples lie."""

import json
from pathlib import Path

import msgspec

from laggard.agent.spool import files
from laggard.alerts import incidents
from laggard.alerts.webhooks import outbox
from laggard.files.recording import layout
from laggard.records import wire
from laggard.reports.timings import table
from laggard.runtime import codec
from laggard.runtime.config import loading
from laggard.store.schema import tables

SAMPLES = Path(__file__).parent / "samples"
CONTENT = "content.jsonl"  # Beside each sample: what went in, as `[kind, fields]` a line.
VERSIONS = {
    "database": tables.VERSION,
    "wire": wire.VERSION,
    "batch": codec.BATCH_VERSION,
    "spool": files.VERSION,
    "recording": layout.FORMAT,
    "config": loading.CONFIG_VERSION,
    "incidents": incidents.VERSION,
    "outbox": outbox.VERSION,
    "baseline": table.VERSION,
}


def samples(name):
    """Oldest first."""
    return sorted(SAMPLES.glob(f"{name}-*"), key=lambda folder: int(folder.name.rpartition("-")[2]))


def content(sample):
    found = {}
    for kind, fields in map(json.loads, (sample / CONTENT).read_bytes().splitlines()):
        found.setdefault(kind, []).append(fields)
    return found


def plain(value):
    return json.loads(msgspec.json.encode(value))
