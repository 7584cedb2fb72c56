"""`laggard report`."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import cast

from laggard.cli.report.text import render_report
from laggard.cli.sources import collector_of, selection_of, time_range
from laggard.cli.terminal import plain, say
from laggard.errors import LaggardError
from laggard.records.answers.health import Health
from laggard.records.answers.report import Report
from laggard.records.answers.request import Explanations
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.reports.page import Findings, render_page
from laggard.reports.wording import SLOWEST_TOLD
from laggard.runtime.client import Client
from laggard.runtime.units import time_span

WATCH_S = 2
_NO_MATCH = "\nCheck the values given to --only, or give a longer --since."
_NO_TRAFFIC = "\nStart an engine with `laggard run -- vllm serve MODEL` and send it traffic, or see `laggard doctor`."
_PAGE_SUFFIXES = (".html", ".htm")


def report(args: argparse.Namespace) -> int:
    client = collector_of(args)
    if args.watch and not client and any(source == "-" or Path(source).is_fifo() for source in args.sources):
        raise LaggardError("a pipe can be read only once; leave --watch out, or give a file")
    if args.html is not None:
        _check_target(Path(args.html), args.sources)
    scope = f"Only {', '.join(args.only)}" if args.only else ""
    while True:
        findings, hint = _of_collector(client, args) if client else _of_files(args)
        if args.html is not None:
            _write_atomically(Path(args.html), render_page(findings, scope))
        if args.json:
            print(json.dumps(findings.report))
        else:
            clear = "\x1b[H\x1b[J" if args.watch and sys.stdout.isatty() else ""
            only = f"{plain(scope)}:\n" if scope else ""
            print(clear + only + render_report(findings.report) + (_NO_MATCH if hint and only else hint))
        if not args.watch:
            if args.html is not None:
                say(f"wrote {args.html}")
            return 0
        time.sleep(WATCH_S)


def _of_collector(client: Client, args: argparse.Namespace) -> tuple[Findings, str]:
    span = time_range(args, client)._asdict() | selection_of(args).pairs()
    found, hint = cast(Report, client.get("report", **span)), ""
    if _is_empty(found) and not args.json:
        stored = cast(Health, client.get("health"))["tables"]["requests"]
        hint = _elsewhere([stored["first_ns"] or 0, stored["last_ns"] or 0]) if stored["rows"] else _NO_TRAFFIC
    if args.html is None:
        return Findings(found, [], Timeline(bucket_s=0, points=[]), Timeline(bucket_s=0, points=[])), hint
    slowest = cast(Explanations, client.get("verdicts", slowest=SLOWEST_TOLD, **span))["verdicts"]
    requests = cast(Timeline[RequestPoint], client.get("timeline", of="requests", **span))
    gpus = cast(Timeline[GpuPoint], client.get("timeline", of="gpus", **span))
    return Findings(found, slowest, requests, gpus), hint


def _of_files(args: argparse.Namespace) -> tuple[Findings, str]:
    from laggard.cli.files.findings import findings_of_files
    from laggard.cli.files.opening import open_files

    span = time_range(args)
    with open_files(args) as files:
        findings, ends = findings_of_files(files, span)
    return findings, _elsewhere(ends) if ends and _is_empty(findings.report) else ""


def _is_empty(found: Report) -> bool:
    return not any(found[count] for count in ("requests", "failed", "cancelled", "running"))


def _elsewhere(ends: list[int]) -> str:
    return f"\nThere are requests from {time_span(min(ends), max(ends))}. Reach them with a longer --since."


def _check_target(path: Path, sources: list[str]) -> None:
    """Before the work. `--html result.json other.json` is an easy slip, so only a page is ever replaced."""
    if path.is_dir() or not path.parent.is_dir():
        raise LaggardError(f"--html {path}: not a file in a folder that exists; give a name such as report.html")
    if not path.exists():
        return
    if any(Path(source).exists() and path.samefile(source) for source in sources):
        raise LaggardError(f"--html {path} is also a source; give another name, such as report.html")
    if not path.is_file() or (path.stat().st_size and path.resolve().suffix.lower() not in _PAGE_SUFFIXES):
        raise LaggardError(f"--html {path} exists and is not a page; give another name, such as report.html")


def _write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".laggard-{os.getpid()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
        draft.replace(path)
    except OSError as error:
        raise LaggardError(f"{path}: cannot be written ({error.strerror}); give --html another place") from None
    finally:
        draft.unlink(missing_ok=True)
