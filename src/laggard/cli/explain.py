"""`laggard explain`."""

import argparse
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping

from laggard.cli.sources import collector_of, selection_of, tell_what_is_lacking, time_range
from laggard.cli.terminal import say, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.report import with_basis
from laggard.records.answers.request import Explanation, Explanations, Matches
from laggard.records.ids import MAX_MATCHES, NOT_FOUND, Match, Sought, check_unambiguous
from laggard.records.rows import Request, Verdict
from laggard.records.summary import WHOLE_WITHIN_MS, TimeRange
from laggard.records.verdicts import OWN_WORK, culprit_name, is_on_prefill_leg
from laggard.runtime.client import Client
from laggard.runtime.escaping import plain
from laggard.runtime.units import duration, moment, several

VERDICT_WAIT_S, ASK_EVERY_S = 10, 1  # A collector that keeps up judges a request within a few seconds.
_ID = re.compile(r"\w[\w-]{5,100}", re.ASCII)


def explain(args: argparse.Namespace) -> int:
    if args.slowest < 1:
        raise LaggardError("--slowest is less than 1; give how many requests to explain")
    if args.only and args.id is not None:
        raise LaggardError("--id names one request already; leave --only out")
    if len(args.sources) == 1 and _ID.fullmatch(name := args.sources[0]) and not os.path.lexists(name):
        raise LaggardError(f"{name}: no such file or folder; if it is a request's id, write --id {name}")
    client = collector_of(args)
    span = time_range(args, client)
    if client and args.id is None:
        tell_what_is_lacking(client, span, args, on_stdout=not args.json)
    clocks: set[str] = set()
    verdicts, lacking = _stored(client, span, args) if client else (_of_files(span, args, clocks), "")
    if lacking and args.json:
        say(lacking)
    elif lacking:
        print(f"{lacking}.\n")
    count = 0
    for count, verdict in enumerate(verdicts, start=1):
        if count > 1 and not args.json:
            print()
        print(json.dumps(verdict) if args.json else render_verdict(verdict, dated=clocks <= {"epoch"}))
    if lacking:
        return 2
    if not count:
        fix = "send traffic" if client else "add a file of requests"
        fix = "check the values given to --only" if args.only else fix
        say(f"no request in this range has a verdict; {fix}, or give a longer --since")
    return 0


def _stored(client: Client, span: TimeRange, args: argparse.Namespace) -> tuple[Iterable[Explanation], str]:
    """The verdicts, and a sentence on those that are still missing after a wait."""
    if args.id is not None:
        return _stored_matches(client, args.id, span), ""
    only, deadline_s = selection_of(args).pairs(), time.monotonic() + VERDICT_WAIT_S
    while True:
        slowest = 1 if args.all else args.slowest
        found: Explanations = client.get("verdicts", slowest=slowest, **span._asdict(), **only)
        missing = found["unjudged"] if args.all else sum(each["own_ms"] is None for each in found["verdicts"])
        # Under traffic there are always newer requests that await a verdict, so the range ends here.
        if found["last_ns"] is not None:
            span = span._replace(end_ns=found["last_ns"] + 1)
        if not missing or time.monotonic() >= deadline_s:
            break
        time.sleep(ASK_EVERY_S)
    which = f"{missing:,} of the {len(found['verdicts']):,} slowest"
    if args.all:
        which = f"{several(missing, 'request')} in this range"
    lacking = f"No verdict yet on {which}; try again when the collector has caught up" if missing else ""
    return _pages(client, span, only) if args.all else found["verdicts"], lacking


def _stored_matches(client: Client, text: str, likely: TimeRange) -> list[Explanation]:
    found: Matches = client.get("find", id=text, **likely._asdict())
    if not found["requests"]:
        raise LaggardError(f"{NOT_FOUND}; it may have expired, or not have arrived yet")
    _tell_of_matches(text, found["by"], [each["id"] for each in found["requests"]], found["more"])
    verdicts = [client.get("request", id=each["id"], end_ns=each["end_ns"])["verdict"] for each in found["requests"]]
    if not any(verdicts):
        raise LaggardError("that request has no verdict yet; it comes a few seconds after the request ends")
    if unjudged := verdicts.count(None):
        say(f"{unjudged} of the {len(verdicts)} requests that match have no verdict yet")
    return sorted(filter(None, verdicts), key=lambda each: (-each["latency_ms"], each["id"]))


def _tell_of_matches(text: str, by: Match | None, ids: list[str], more: bool) -> None:
    check_unambiguous(text, by, ids)
    if more:
        say(f"over {MAX_MATCHES} requests match, of which these are the latest")


def _pages(client: Client, span: TimeRange, only: Mapping[str, str]) -> Iterator[Explanation]:
    start_ns: int | None = span.start_ns
    while start_ns is not None:
        page: Explanations = client.get("verdicts", start_ns=start_ns, end_ns=span.end_ns, **only)
        yield from page["verdicts"]
        start_ns = page["next_ns"]


def _of_files(span: TimeRange, args: argparse.Namespace, clocks: set[str]) -> Iterator[Explanation]:
    """It adds to `clocks` those of the requests that it has read."""
    from laggard.cli.files.opening import open_files
    from laggard.diagnosis import story
    from laggard.reports.of_files.summary import slowest, verdicts_on

    kept: list[Verdict] = []
    sought, matches = Sought.of(args.id or ""), list[Request]()
    with open_files(args) as files:
        for evidence, chosen in files.parts(span if args.id is None else TimeRange()):
            clocks.update(request.clock for request in chosen.requests)
            if args.all:
                verdicts = verdicts_on(evidence, chosen.requests, files.progress)
                files.progress.clear()
                yield from map(story.explain, verdicts)
            elif args.id is not None:
                own = sought.best(chosen.requests + chosen.running)
                matches = sought.best(matches + own)
                kept += verdicts_on(evidence, [each for each in own if each in matches], files.progress)
                kept = [
                    each
                    for each in kept
                    if (each.end_ns, each.id) in {(it.end_ns, it.id) for it in matches[:MAX_MATCHES]}
                ]
            else:
                # Diagnosing one request costs a pass over its block, so skip those faster than all that are kept.
                least_ms = kept[-1].latency_ms - WHOLE_WITHIN_MS if len(kept) == args.slowest else 0
                own = [each for each in chosen.requests if each.end_ns - each.start_ns >= least_ms * 1e6]
                kept += verdicts_on(evidence, slowest(own, args.slowest), files.progress)
                kept = sorted(kept, key=_slowest_first)[: args.slowest]
        if args.id is not None:
            if not kept:
                raise LaggardError(f"{NOT_FOUND}; `laggard explain --slowest 10` lists some")
            by, ids = sought.match(matches[0]), [each.id for each in matches]
            _tell_of_matches(args.id, by, ids, more=len(matches) > MAX_MATCHES)
        files.say_notes()
    yield from map(story.explain, sorted(kept, key=_slowest_first))


def _slowest_first(verdict: Verdict) -> tuple[float, str]:
    return -verdict.latency_ms, verdict.id


def render_verdict(verdict: Explanation, dated: bool = True) -> str:
    title = verdict["id"] + (f" (tenant {verdict['tenant']})" if verdict["tenant"] else "")
    facts = [f"began {moment(verdict['end_ns'] - round(verdict['latency_ms'] * 1e6))}"] if dated else []
    replicas = [leg["replica"] for leg in verdict.get("legs", ())] or [verdict["replica"]]
    facts += [f"replica {' then '.join(filter(None, replicas))}"] if any(replicas) else []
    facts += [] if verdict["ttft_ms"] is None else [f"TTFT {duration(verdict['ttft_ms'])}"]
    title = " · ".join([title, *facts])
    rows = [] if verdict["own_ms"] is None else [[OWN_WORK, "", duration(verdict["own_ms"])]]
    for charge in verdict["causes"]:
        names = ", ".join(dict.fromkeys(map(culprit_name, charge.get("culprits", ())[:2])))
        cause = with_basis(plain(charge["cause"]), charge.get("basis")) + " in prefill" * is_on_prefill_leg(charge)
        rows.append([cause, plain(names), duration(charge["ms"])])
    story = wrapped(f"  {verdict['story']}", "  ")
    return "\n".join([plain(title), *story, *(f"    {line}" for line in table(rows, text_columns=2))])
