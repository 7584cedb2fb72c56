"""`laggard report`: the answer first, and one screen of evidence. `--all` shows the rest."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from laggard.cli.incident import render_incident
from laggard.cli.sources import collector_of, has_a_pipe, objectives_of, selection_of, time_range
from laggard.cli.terminal import bullets, clipped, clipped_id, paragraphs, say, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.blame import NamedCulprit
from laggard.records.answers.figures import Figures
from laggard.records.answers.report import Budgeted, Gpu, Rank, Report, Route, Run, TailCause, headline_lines
from laggard.records.answers.request import RequestFacts
from laggard.records.answers.timelines import Timeline
from laggard.records.latency import MAIN_LATENCIES, PHASES, SHORT_TITLES, TITLES
from laggard.records.objectives import Objective
from laggard.records.own_figures import OnlySummary
from laggard.records.shapes import shape_label
from laggard.records.summary import LEVELS
from laggard.records.verdicts import DIVIDED
from laggard.reports import wording
from laggard.reports.incident import incident_sections
from laggard.reports.page import Findings, render_page
from laggard.reports.wording import SLOWEST_TOLD, level_cell
from laggard.runtime.client import Client
from laggard.runtime.escaping import plain
from laggard.runtime.units import duration, moment, number, several, time_span

WATCH_S = 2
_NO_MATCH = "\nCheck the values given to --only, or give a longer --since."
_NO_TRAFFIC = "\nStart an engine with `laggard run -- vllm serve MODEL` and send it traffic, or see `laggard doctor`."
_PAGE_SUFFIXES = (".html", ".htm")
MAX_CAUSES, MAX_GPUS, MAX_RUNS, MAX_ROUTES = 3, 4, 20, 3  # Without --all.
MIN_SHARE_TO_DIVIDE = 0.15  # A smaller cause with several culprits is not worth a line for each.
_TITLE_CHARS = 9
MAX_NAME_CHARS = 40


def report(args: argparse.Namespace) -> int:
    client = collector_of(args)
    if args.watch and not client and has_a_pipe(args):
        raise LaggardError("a pipe can be read only once; leave --watch out, or give a file")
    if args.html is not None:
        _check_target(Path(args.html), args.sources)
    scope = f"Only {', '.join(args.only)}" if args.only else ""
    if args.json and args.markdown:
        raise LaggardError("--json and --markdown both say what to print; give one")
    objectives = objectives_of(args)
    while True:
        try:
            findings, hint = _of_collector(client, objectives, args) if client else _of_files(objectives, args)
        except OnlySummary as summary:
            from laggard.cli.files import summaries

            return summaries.report(summary, objectives, args)
        if args.html is not None:
            _write_atomically(Path(args.html), render_page(findings, scope))
        if args.json:
            print(json.dumps(findings.report))
        elif args.markdown:
            print(render_incident(findings.report, scope))
        else:
            clear = "\x1b[H\x1b[J" if args.watch and sys.stdout.isatty() else ""
            only = f"{plain(scope)}:\n" if scope else ""
            print(clear + only + render_report(findings.report, args.all) + (_NO_MATCH if hint and only else hint))
        if not args.watch:
            if args.html is not None:
                say(f"wrote {args.html}")
            return 0
        time.sleep(WATCH_S)


def _of_collector(client: Client, objectives: list[Objective], args: argparse.Namespace) -> tuple[Findings, str]:
    span = time_range(args, client)._asdict() | selection_of(args).pairs()
    found, hint = client.get("report", slo="\n".join(each.text for each in objectives) or None, **span), ""
    if _is_empty(found) and not args.json:
        stored = client.get("health")["tables"]["requests"]
        hint = _elsewhere([stored["first_ns"] or 0, stored["last_ns"] or 0]) if stored["rows"] else _NO_TRAFFIC
    if args.html is None:
        return Findings(found, [], Timeline(bucket_s=0, points=[]), Timeline(bucket_s=0, points=[])), hint
    slowest = client.get("verdicts", slowest=SLOWEST_TOLD, **span)["verdicts"]
    requests, gpus = (client.get("timeline", of=table, **span) for table in ("requests", "gpus"))
    return Findings(found, slowest, requests, gpus), hint


def _of_files(objectives: list[Objective], args: argparse.Namespace) -> tuple[Findings, str]:
    from laggard.cli.files.findings import findings_of_files
    from laggard.cli.files.opening import open_files

    span = time_range(args)
    with open_files(args) as files:
        findings, ends = findings_of_files(files, span, objectives, over_time=args.html is not None)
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


def render_report(report: Report, everything: bool = False) -> str:
    files = bullets(wording.file_lines(report))
    return paragraphs(
        _opening(report),
        _situation(report, everything),
        *(_incident(report) if everything else ()),
        _runs(report.get("runs", []), everything),
        _causes(report, everything),
        flow_lines(report["flows"], everything),
        _percentiles(report, everything),
        _gpus(report, everything),
        _slowest(report["slowest"]) + _notes(report["not_visible"]) if everything else [],
        ["Files", *files] if files else [],
        [] if everything else _the_rest(report),
    )


def _titled(title: str, text: str) -> list[str]:
    indent = " " * _TITLE_CHARS
    return wrapped(f"{title}:".ljust(_TITLE_CHARS) + text, indent) if title else wrapped(text)


def _opening(report: Report) -> list[str]:
    warning = wrapped(wording.before_headline(report))
    return warning + [line for title, text in headline_lines(report["headline"]) for line in _titled(title, text)]


def _situation(report: Report, everything: bool) -> list[str]:
    said = [("Also", text) for text in report["headline"]["also"]]
    if not everything:
        said += [("Alerts", _alerts(report)), ("Changed", _latest_change(report))]
        said.append(("Load", report["load"]["sentence"] if report["load"] else ""))
    counts, *others = wording.about_the_data(report) or [""]
    said += [("Data", counts), ("Note", " ".join(others))]
    return [line for title, text in said if text for line in _titled(title, text)]


def _alerts(report: Report) -> str:
    """The headline already names missed objectives, so any other alert is named before theirs."""
    firing = [each for each in report["alerts"] if each["resolved_ns"] is None]
    ended = len(report["alerts"]) - len(firing)
    said = []
    if first := min(firing, key=lambda each: "objective" in each["labels"], default=None):
        more = f", and {len(firing) - 1:,} more" if len(firing) > 1 else ""
        said.append(f"{wording.incident_name(first)} since {moment(first['fired_ns'])}{more}.")
    if ended:
        said.append(f"{'' if firing else 'None is firing. '}{several(ended, 'alert')} ended.")
    return " ".join(said)


def _latest_change(report: Report) -> str:
    if not (changes := report["changes"]):
        return ""
    earlier = f" ({len(changes) - 1:,} earlier)" if len(changes) > 1 else ""
    return f"{changes[-1]['sentence']}, {wording.change_time(changes[-1])}{earlier}."


def _incident(report: Report) -> list[list[str]]:
    """A row to a line, since its cells are too long for columns."""
    return [
        [*wrapped(f"{each.title}: {each.sentence}"), *bullets(" · ".join(filter(None, row)) for row in each.rows)]
        for each in incident_sections(report)
    ]


def _the_rest(report: Report) -> list[str]:
    notes = report["not_visible"]
    if not report["requests"]:
        return _notes(notes)
    unseen = f", and {several(len(notes), 'note')} on what was not visible" if notes else ""
    return wrapped(f"--all adds phases, shapes, ranks and the slowest requests{unseen}.")


def _percentiles(report: Report, everything: bool) -> list[str]:
    rows = [["ms", "count", *(f"{level.upper()} " for level in LEVELS), "P99/P50"]]
    for metric, figures in report["latency_ms"].items():
        title = TITLES[metric] + (f" ({report['network']})" if metric == "network" else "")
        if everything or metric in MAIN_LATENCIES:
            rows.append(_row(f"  {title}" if metric in (*PHASES, "collective") else title, figures))
    if everything and (shapes := wording.telling_shapes(report)):
        rows.append(_section(wording.shapes_title(shapes)))
        rows += [_row(f"  {shape_label(shape)}", shape["latency_ms"]["e2e"]) for shape in shapes]
    if everything and report["ranks"]:
        rows += [_section("Steps by rank"), *_ranks(report["ranks"])]
    if len(rows) == 1:
        return []
    if any(cell.endswith("*") for row in rows for cell in row[2:]):
        rows[0][0] += " (* rough: too few values)"
    return table(rows)


def _section(title: str) -> list[str]:
    return [title, *[""] * (len(LEVELS) + 2)]


def _row(title: str, figures: Figures | None) -> list[str]:
    return _section(f"{title}: not measured") if figures is None else [title, *wording.level_cells(figures)]


def _ranks(ranks: list[Rank]) -> list[list[str]]:
    rows, has_several = [], len({rank["replica"] for rank in ranks}) > 1
    for rank in ranks:
        name = f"  {clipped(rank['replica'], 20)} rank {rank['rank']}" if has_several else f"  rank {rank['rank']}"
        if rank["collective_ms"] and rank["collective_ms"]["max"]:
            name += f" (collectives: P50 {number(rank['collective_ms']['p50'])})"
        rows.append(_row(name, rank["step_ms"]))
    return rows


def _gpus(report: Report, everything: bool) -> list[str]:
    """On the first screen only those in trouble, unless readings are all that there is."""
    gpus = shown = report["gpus"]
    if not everything:
        shown = [gpu for gpu in gpus if gpu["trouble"] or not report["requests"]]
    if not everything and len(shown) > MAX_GPUS:
        shown = sorted(shown, key=lambda gpu: (-len(gpu["trouble"]), -_hottest(gpu)))[:MAX_GPUS]
    (headings, *rows), text_columns = wording.gpu_table(shown)
    if len(shown) < len(gpus):
        headings[0] += f" (worst {len(shown)} of {len(gpus)})"
    rows = [[f"  {clipped(name, 30)}", *(clipped(cell, 22) for cell in cells)] for name, *cells in rows]
    return table([headings, *rows], text_columns) if shown else []


def _hottest(gpu: Gpu) -> float:
    return gpu["temperature_c"]["max"] if gpu["temperature_c"] else 0


def _runs(runs: list[Run], everything: bool) -> list[str]:
    most = len(runs) if everything else MAX_RUNS
    rows = [["Runs (pick one with --run N)", *wording.RUN_HEADINGS]]
    for place, run in enumerate(runs[:most]):
        rows.append([f"  {clipped(wording.run_title(place, run), 28)}", *wording.run_cells(run)])
    more = [f"  and {len(runs) - most} more, with --all"] if len(runs) > most else []
    return table(rows, text_columns=2) + more if runs else []


def _slowest(requests: list[RequestFacts]) -> list[str]:
    rows = [["Slowest (`laggard explain`)", "tenant", "mostly", "total"]]
    for request in requests:
        main = request["main_cause"]["cause"] if request["main_cause"] else "no verdict yet"
        who = [f"  {clipped_id(request['id'], 50)}", clipped(request["tenant"] or "-", 12)]
        rows.append([*who, plain(main), duration(e2e) if (e2e := request["latency_ms"]["e2e"]) else "-"])
    return table(rows, text_columns=3) if requests else []


def _causes(report: Report, everything: bool) -> list[str]:
    if not (tail := wording.attributed_tail(report)):
        return []
    metrics, lead = [metric for metric in DIVIDED if metric in tail["own_shares"]], report["headline"]["metric"]
    lead = lead if lead in metrics else "e2e"
    rows = [["Time above P99", "culprit", *map(SHORT_TITLES.__getitem__, metrics), f"{SHORT_TITLES[lead]} P99 without"]]
    rows.append(["  own work", "", *(wording.percent(tail["own_shares"][metric]) for metric in metrics), ""])
    largest = sorted(report["causes"], key=lambda cause: -max(cause["shares"].values()))
    for cause in sorted(largest[: None if everything else MAX_CAUSES], key=lambda cause: -cause["shares"][lead]):
        rows += _cause_rows(cause, metrics, lead, everything)
    lines = table(rows, text_columns=2)
    for sentence in wording.straggler_sentences(report)[: None if everything else 1]:
        lines += wrapped(sentence)
    return lines + wrapped(" ".join(each["sentence"] for each in tail["sets_apart"] if everything))


def _cause_rows(cause: TailCause, metrics: Sequence[str], lead: str, everything: bool) -> list[list[str]]:
    of = lead if cause["shares"][lead] >= wording.MIN_SHARE_TO_LIST else cause["culprits_of"]
    culprits, share = cause["culprits_by_latency"][of], cause["shares"][of]
    who, divided = "plain overload" if of in cause["overload_in"] else "", []
    if wording.is_sole(culprits, share):
        who = _short_name(culprits[0])
    elif everything and wording.has_exact_shares(culprits) and share >= MIN_SHARE_TO_DIVIDE:
        divided = [_culprit_row(cause, each, metrics) for each in culprits]
    elif culprits:
        who = f"led by {_short_name(culprits[0])}"
    without = cause["p99_without_ms"].get(lead)
    shares = [wording.percent(cause["shares"].get(metric)) for metric in metrics]
    return [[f"  {plain(cause['cause'])}", who, *shares, f"about {duration(without)}" if without else ""], *divided]


def _short_name(culprit: NamedCulprit) -> str:
    return clipped(f"tenant {culprit['tenant']}", 20) if culprit["tenant"] else _own_name(culprit)


def _own_name(culprit: NamedCulprit) -> str:
    return (clipped_id if culprit["kind"] == "requests" else clipped)(culprit["name"], 20)


def _culprit_row(cause: TailCause, culprit: NamedCulprit, metrics: Sequence[str]) -> list[str]:
    """One of a cause's several culprits, with its own share of each latency for which it is named."""
    named = (cause["culprits_by_latency"].get(metric, ()) for metric in metrics)
    who = culprit["name"], culprit["tenant"]
    shares = [{(each["name"], each["tenant"]): each["share"] for each in own}.get(who) for own in named]
    return ["    of which", _own_name(culprit), *map(wording.percent, shares), ""]


def _notes(notes: Sequence[str]) -> list[str]:
    return ["Not visible", *bullets(notes)] if notes else []


def flow_lines(routes: list[Route], everything: bool = False) -> list[str]:
    if not routes:
        return []
    has_several = len({route["service"] for route in routes} - {""}) > 1
    most = len(routes) if everything else MAX_ROUTES
    worst, *others = (_sentence(route, has_several) for route in routes[:most])
    more = [f"and {len(routes) - most} more routes, with --all"] if len(routes) > most else []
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
