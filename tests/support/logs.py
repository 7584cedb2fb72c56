"""Reads a log from text or bytes, as `laggard report` would."""

from laggard.diagnosis.columns import Columns
from laggard.files.file import File, Options
from laggard.files.gpus import smi_csv, smi_xml
from laggard.files.logs import request_log
from laggard.records.latency import measure
from laggard.records.rows import Request


def read_log(folder, content, zone=None, **columns):
    """The rows, and the file with its notes and skips."""
    path = folder / "log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = File(path, "log", Options(columns, zone), lambda _: None)
    reader = next(each.READER for each in (smi_xml, smi_csv, request_log) if each.READER.recognises(file))
    return single_rows(reader.read(file)), file


def single_rows(rows):
    return [each for row in rows for each in (row if isinstance(row, Columns) else [row])]


def figures(rows, metric="e2e"):
    return [measure(row)[metric] for row in rows if isinstance(row, Request)]
