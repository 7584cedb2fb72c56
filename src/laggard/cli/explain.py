"""`laggard explain`."""

import argparse
import json
import textwrap
from collections.abc import Iterator

from laggard.cli.report_text import WIDTH
from laggard.cli.sources import open_sources, time_range, verdicts_on
from laggard.cli.terminal import plain, say, table
from laggard.client import Client, Json
from laggard.errors import LaggardError
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.records.verdicts import culprit_name
from laggard.units import duration


def explain(args: argparse.Namespace) -> int:
    if args.slowest < 1:
        raise LaggardError("--slowest is less than 1; give how many requests to explain")
    source = open_sources(args)
    span = time_range(args, of_files=isinstance(source, Records))
    verdicts = _stored(source, span, args) if isinstance(source, Client) else _of_files(source, span, args)
    count = 0
    for count, verdict in enumerate(verdicts, start=1):
        print(json.dumps(verdict) if args.json else "\n" * (count > 1) + render_verdict(verdict))
    if not count:
        say("no request in this range has a verdict; send traffic, or give a longer --since")
    return 0


def _stored(client: Client, span: TimeRange, args: argparse.Namespace) -> Iterator[Json]:
    if args.id is not None:
        if not (verdict := client.get("request", id=args.id)["verdict"]):
            raise LaggardError("that request has no verdict yet; it comes a few seconds after the request ends")
        yield verdict
    elif args.all:
        start_ns = span.start_ns
        while start_ns is not None:
            page = client.get("verdicts", start_ns=start_ns, end_ns=span.end_ns)
            yield from page["verdicts"]
            start_ns = page["next_ns"]
    else:
        yield from client.get("verdicts", slowest=args.slowest, **span._asdict())["verdicts"]


def _of_files(records: Records, span: TimeRange, args: argparse.Namespace) -> Iterator[Json]:
    from laggard.diagnosis import story

    requests = [request for request in records.requests if span.holds(request.end_ns)]
    if args.id is not None:
        requests = [request for request in records.requests + records.running if request.id == args.id]
        if not requests:
            raise LaggardError(f"no request has the id {args.id[:80]!r}; `laggard explain --slowest 10` lists some")
    elif not args.all:
        requests = sorted(requests, key=lambda request: request.start_ns - request.end_ns)[: args.slowest]
    verdicts = verdicts_on(records, requests)
    verdicts.sort(key=lambda verdict: (verdict.end_ns, verdict.id) if args.all else (-verdict.latency_ms, verdict.id))
    return map(story.explain, verdicts)


def render_verdict(verdict: Json) -> str:
    title = verdict["id"] + (f" (tenant {verdict['tenant']})" if verdict["tenant"] else "")
    rows = [["own work", "", duration(verdict["own_ms"])]]
    for charge in verdict["causes"]:
        names = ", ".join(culprit_name(culprit) for culprit in charge.get("culprits", ())[:2])
        rows.append(
            [
                plain(charge["cause"]) + " (inferred)" * (charge.get("basis") == "inferred"),
                plain(names),
                duration(charge["ms"]),
            ]
        )
    story = textwrap.wrap(plain(verdict["story"]), WIDTH - 2, break_on_hyphens=False)
    return "\n  ".join([plain(title), *story, *(f"  {line}" for line in table(rows, text_columns=2))])
