"""`laggard report`, laid out for one screen. What does not fit is counted, and is all in `--json`."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from laggard.cli.sources import collector_of, selection_of, time_range
from laggard.cli.terminal import bullets, clipped, paragraphs, plain, say, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.figures import Figures
from laggard.records.answers.report import Budgeted, Gpu, NamedCulprit, Rank, Report, Route, Run, TailCause
from laggard.records.answers.request import RequestFacts
from laggard.records.answers.timelines import Timeline
from laggard.records.latency import PHASES, TITLES
from laggard.records.shapes import shape_label
from laggard.records.summary import LEVELS
from laggard.reports import wording
from laggard.reports.page import Findings, render_page
from laggard.reports.wording import SLOWEST_TOLD, level_cell
from laggard.runtime.client import Client
from laggard.runtime.units import duration, number, time_span

WATCH_S = 2
_NO_MATCH = "\nCheck the values given to --only, or give a longer --since."
_NO_TRAFFIC = "\nStart an engine with `laggard run -- vllm serve MODEL` and send it traffic, or see `laggard doctor`."
_PAGE_SUFFIXES = (".html", ".htm")
MAX_SHAPES, MAX_RANKS, MAX_GPUS, MAX_NOTES = 4, 4, 4, 5
MAX_CAUSES, MAX_FAILURES, MAX_RUNS = 4, 3, 20
MIN_SHARE_TO_DIVIDE = 0.15  # A smaller cause with several culprits is not worth a line for each.
MAX_ROUTES = 3
MAX_NAME_CHARS = 40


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
    found, hint = client.get("report", **span), ""
    if _is_empty(found) and not args.json:
        stored = client.get("health")["tables"]["requests"]
        hint = _elsewhere([stored["first_ns"] or 0, stored["last_ns"] or 0]) if stored["rows"] else _NO_TRAFFIC
    if args.html is None:
        return Findings(found, [], Timeline(bucket_s=0, points=[]), Timeline(bucket_s=0, points=[])), hint
    slowest = client.get("verdicts", slowest=SLOWEST_TOLD, **span)["verdicts"]
    requests, gpus = (client.get("timeline", of=table, **span) for table in ("requests", "gpus"))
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


def render_report(report: Report) -> str:
    files = bullets(wording.file_lines(report))
    return paragraphs(
        _heading(report),
        _runs(report.get("runs", [])),
        _causes(report),
        flow_lines(report["flows"]),
        _percentiles(report),
        _gpus(report["gpus"]) + _slowest(report["slowest"]) + _notes(report["not_visible"]),
        ["Files", *files] if files else [],
    )


def _heading(report: Report) -> list[str]:
    lines = wrapped(wording.chosen_run(report) + report["summary"]) + wrapped(wording.counts_line(report))
    if reasons := [f"{count:,} {clipped(why, 40)}" for why, count in report["failures"].items() if why]:
        lines += wrapped(f"Failures: {', '.join(reasons[:MAX_FAILURES])}.")
    if report["recording"]:
        lines += wrapped(f"This is a recording, not live traffic: {report['recording']}")
    return lines


def _percentiles(report: Report) -> list[str]:
    rows = [["ms", "count", *(f"{level.upper()} " for level in LEVELS), "P99/P50"]]
    for metric, figures in report["latency_ms"].items():
        title = TITLES[metric] + (f" ({report['network']})" if metric == "network" else "")
        rows.append(_row(f"  {title}" if metric in (*PHASES, "collective") else title, figures))
    shapes = wording.telling_shapes(report)
    rows += _section(wording.shapes_title(shapes), "slowest", len(shapes), MAX_SHAPES)
    for shape in shapes[:MAX_SHAPES]:
        rows.append(_row(f"  {shape_label(shape)}", shape["latency_ms"]["e2e"]))
    rows += _ranks(report["ranks"])
    if len(rows) == 1:
        return []
    if any(cell.endswith("*") for row in rows for cell in row[2:]):
        rows[0][0] += " (* rough: too few values)"
    return table(rows)


def _section(title: str, which: str, count: int, most: int) -> list[list[str]]:
    title += f", {which} {most}/{count}" if count > most else ""
    return [[title, *[""] * (len(LEVELS) + 2)]] if count else []


def _row(title: str, figures: Figures | None) -> list[str]:
    if figures is None:
        return [f"{title}: not measured", *[""] * (len(LEVELS) + 2)]
    return [title, *wording.level_cells(figures)]


def _ranks(ranks: list[Rank]) -> list[list[str]]:
    rows = _section("Steps by rank", "slowest", len(ranks), MAX_RANKS)
    several = len({rank["replica"] for rank in ranks}) > 1
    if len(ranks) > MAX_RANKS:
        ranks = sorted(ranks, key=lambda rank: -rank["step_ms"]["p99"] if rank["step_ms"] else 0)
    for rank in ranks[:MAX_RANKS]:
        name = f"  {clipped(rank['replica'], 20)} rank {rank['rank']}" if several else f"  rank {rank['rank']}"
        if rank["collective_ms"] and rank["collective_ms"]["max"]:
            name += f" (collectives: P50 {number(rank['collective_ms']['p50'])})"
        rows.append(_row(name, rank["step_ms"]))
    return rows


def _gpus(gpus: list[Gpu]) -> list[str]:
    if len(gpus) > MAX_GPUS:
        gpus = sorted(gpus, key=lambda gpu: (-len(gpu["trouble"]), -_hottest(gpu)))
    (headings, *rows), text_columns = wording.gpu_table(gpus[:MAX_GPUS])
    if len(gpus) > MAX_GPUS:
        headings[0] += f" (worst {MAX_GPUS} of {len(gpus)})"
    rows = [[f"  {clipped(name, 30)}", *(clipped(cell, 22) for cell in cells)] for name, *cells in rows]
    return table([headings, *rows], text_columns) if gpus else []


def _hottest(gpu: Gpu) -> float:
    return gpu["temperature_c"]["max"] if gpu["temperature_c"] else 0


def _runs(runs: list[Run]) -> list[str]:
    rows = [["Runs (pick one with --run N)", *wording.RUN_HEADINGS]]
    for place, run in enumerate(runs[:MAX_RUNS]):
        rows.append([f"  {clipped(wording.run_title(place, run), 28)}", *wording.run_cells(run)])
    more = [f"  and {len(runs) - MAX_RUNS} more, in --json"] if len(runs) > MAX_RUNS else []
    return table(rows, text_columns=2) + more if runs else []


def _slowest(requests: list[RequestFacts]) -> list[str]:
    rows = [["Slowest (`laggard explain`)", "tenant", "mostly", "total"]]
    for request in requests:
        main = request["main_cause"]["cause"] if request["main_cause"] else "no verdict yet"
        who = [f"  {clipped(request['id'], 50)}", clipped(request["tenant"] or "-", 12)]
        rows.append([*who, plain(main), duration(e2e) if (e2e := request["latency_ms"]["e2e"]) else "-"])
    return table(rows, text_columns=3) if requests else []


def _causes(report: Report) -> list[str]:
    if not (tail := wording.attributed_tail(report)):
        return []
    metrics = ("e2e", "ttft", "max_gap")
    rows = [["Time of requests above P99", "culprit", "end to end", "TTFT", "longest gap", "P99 without (est.)"]]
    rows.append(["  own work", "", *(wording.percent(tail["own_shares"].get(metric)) for metric in metrics), ""])
    shown = sorted(report["causes"], key=lambda cause: -max(cause["shares"].values()))[:MAX_CAUSES]
    for cause in (cause for cause in report["causes"] if cause in shown):
        rows += _cause_rows(cause, metrics)
    lines = table(rows, text_columns=2)
    for sentence in wording.straggler_sentences(report)[:2]:
        lines += wrapped(sentence)
    return lines + wrapped(" ".join(each["sentence"] for each in tail["sets_apart"][:2]))


def _cause_rows(cause: TailCause, metrics: Sequence[str]) -> list[list[str]]:
    culprits, share = cause["culprits"], cause["shares"][cause["culprits_of"]]
    who, divided = "", []
    if wording.is_sole(culprits, share):
        who = clipped(culprits[0]["name"], 20)
    elif wording.has_exact_shares(culprits) and share >= MIN_SHARE_TO_DIVIDE:
        divided = [_culprit_row(cause, each, metrics) for each in culprits]
    elif culprits:
        who = f"led by {clipped(culprits[0]['name'], 20)}"
    without = cause["p99_without_ms"].get("e2e")
    shares = [wording.percent(cause["shares"].get(metric)) for metric in metrics]
    return [[f"  {plain(cause['cause'])}", who, *shares, duration(without) if without else ""], *divided]


def _culprit_row(cause: TailCause, culprit: NamedCulprit, metrics: Sequence[str]) -> list[str]:
    """One of a cause's several culprits, with its own share of each latency for which it is named."""
    named = (cause["culprits_by_latency"].get(metric, ()) for metric in metrics)
    who = culprit["name"], culprit["tenant"]
    shares = [{(each["name"], each["tenant"]): each["share"] for each in own}.get(who) for own in named]
    return ["    of which", clipped(culprit["name"], 20), *map(wording.percent, shares), ""]


def _notes(notes: Sequence[str]) -> list[str]:
    more = [f"- and {len(notes) - MAX_NOTES} more, in --json"] if len(notes) > MAX_NOTES else []
    return ["Not visible", *bullets(notes[:MAX_NOTES]), *more] if notes else []


def flow_lines(routes: list[Route]) -> list[str]:
    if not routes:
        return []
    several = len({route["service"] for route in routes} - {""}) > 1
    worst, *others = (_sentence(route, several) for route in routes[:MAX_ROUTES])
    more = [f"and {len(routes) - MAX_ROUTES} more routes, in --json"] if len(routes) > MAX_ROUTES else []
    return [*worst, *_phases(routes[0]), *(line for lines in others for line in lines), *more]


def _sentence(route: Route, with_service: bool) -> list[str]:
    name = f"{route['service']} {route['route']}" if with_service else route["route"]
    return wrapped(f"Route {clipped(name, MAX_NAME_CHARS)}: {route['finding']}", "  ")


def _phases(route: Route) -> list[str]:
    if not route["latency_ms"]:
        return []
    columns: dict[str, Budgeted] = {"total": route, **route["phases"]}
    rows = [["  ms", *columns]]
    # A phase's percentiles are of the flows that had it, which for a fallback are few.
    counts = [each["latency_ms"]["count"] if each["latency_ms"] else 0 for each in columns.values()]
    rows.append(["  count", *(f"{count:,} " for count in counts)])
    for level in ("p50", "p99"):
        cells = [level_cell(each["latency_ms"], level) if each["latency_ms"] else "- " for each in columns.values()]
        rows.append([f"  {level.upper()}", *cells])
    if route["over_budget"] is not None:
        budgets_ms = [each["budget_ms"] for each in columns.values()]
        rows.append(["  budget", *(f"{number(ms)} " if ms else "- " for ms in budgets_ms)])
    return table(rows)
