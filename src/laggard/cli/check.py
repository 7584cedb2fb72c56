"""`laggard check`, and its summary in Markdown that also reads well in a log."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator

from laggard.cli.markdown import as_text, table
from laggard.cli.sources import collector_of, dropped_in, incomplete, objectives_of, time_range, wait_until_stored
from laggard.cli.terminal import clipped
from laggard.errors import LaggardError
from laggard.records.answers.blame import Why
from laggard.records.answers.objectives import Check, Checked, RangeResult, RunResult, State, outcomes_of
from laggard.records.objectives import Objective
from laggard.records.outcomes import MATERIAL_SHARE, lost_requests, mostly_unfinished, not_ended, unfinished_clause
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import RUN, Records
from laggard.records.verdicts import NEARLY_ALL_JUDGED
from laggard.reports.wording import lacking_sentences, who
from laggard.runtime.client import Client
from laggard.runtime.config.objectives import EXAMPLE, MAX_CHARS, amount, budget, length, share

RESULTS = {
    "met": "met",
    "missed": "**missed**",
    "unfinished": "**unfinished**",
    "not_measured": "**not measured**",
    "no_requests": "**no requests**",
}
_FAILURES = {
    "missed": ("missed",),
    "with most requests unfinished": ("unfinished",),
    "without evidence": ("not_measured", "no_requests"),
}
_FIGURES = ("Measured", "Limit", "Count", "Bad", "Budget left")


def check(args: argparse.Namespace) -> int:
    if not (objectives := objectives_of(args)):
        raise LaggardError(f"there is no objective to check; give one like --slo '{EXAMPLE}'")
    client = collector_of(args)
    try:
        checked = _of_collector(client, objectives, args) if client else _of_files(objectives, args)
    except OnlySummary as summary:
        from laggard.cli.files import summaries

        return summaries.check(summary, objectives, args)
    met = all(entry["state"] == "met" for entry in checked["objectives"])
    # Data that is still on its way may undo a miss as well as a pass. Dropped data never comes, so a miss stands.
    in_doubt = bool(checked["behind"]) or (met and any(map(_could_be_missed, checked["objectives"])))
    is_decided = args.allow_incomplete or not in_doubt
    found: Check = {"passed": met and is_decided, "complete": not in_doubt, **checked}
    print(json.dumps(found) if args.json else render_check(found, is_decided))
    if not is_decided:
        raise incomplete(found["behind"], found["dropped_requests"])
    return 0 if met else 1


def _could_be_missed(entry: RunResult) -> bool:
    """Whether it would be missed if every dropped request had been bad."""
    lost = entry["dropped_requests"] * max(1, entry["total"] / max(1, entry["completed"]))  # In gaps, for ITL.
    return bool(lost and entry["bad"] + lost > (1 - entry["level"]) * (entry["total"] + lost))


def _of_collector(client: Client, objectives: list[Objective], args: argparse.Namespace) -> Checked:
    spans = {objective: time_range(args, client, objective.over_ns) for objective in objectives}
    behind = wait_until_stored(args, [(client, span, objective.selection) for objective, span in spans.items()])
    dropped = {objective: dropped_in(client, span) for objective, span in spans.items()}
    entries: list[RunResult] = []
    for objective, span in spans.items():
        groups: list[RangeResult] = client.get("check", slo=objective.text, **span._asdict())["groups"]
        entries += [{**entry, "run": None, "dropped_requests": dropped[objective]} for entry in groups]
    return {"objectives": entries, "behind": behind, "dropped_requests": max(dropped.values())}


def _of_files(objectives: list[Objective], args: argparse.Namespace) -> Checked:
    from laggard.cli.files.opening import open_files
    from laggard.files.load import describe_files
    from laggard.reports.objectives.of_files import ObjectiveTally
    from laggard.reports.of_files.columns import Scratch

    span = time_range(args)
    with open_files(args) as files, Scratch() as scratch:
        runs: defaultdict[str | None, list[ObjectiveTally]] = defaultdict(
            lambda: [ObjectiveTally(objective, scratch) for objective in objectives]
        )
        dropped = 0
        for block, chosen in files.parts(span):
            dropped += lost_requests(chosen.drops)
            for name, part in _by_run(chosen).items():
                for tally in runs[name]:
                    tally.add(block, part)
        names: list[str | None] = [name for name in files.inputs.runs.names if name in runs]
        names += [name for name in runs if name not in names]
        entries: list[RunResult] = []
        for place in range(len(objectives)):
            own: list[RunResult] = [
                {**entry, "run": name, "dropped_requests": dropped}
                for name in names
                for entry in runs[name][place].entries()
            ]
            # A run of another model is no failure of an objective for this one.
            entries += [each for each in own if any(outcomes_of(each).values())] or own[-1:]
        files.say_notes()
        return {"objectives": entries, "behind": [], "dropped_requests": dropped, **describe_files(files.inputs)}


def _by_run(records: Records) -> dict[str | None, Records]:
    """Flows belong to no run."""
    runs: defaultdict[str | None, Records] = defaultdict(lambda: Records(traces=records.traces))
    runs[None].flows = records.flows
    for request in records.requests:
        runs[request.labels.get(RUN)].requests.append(request)
    for request in not_ended(records.running, records.requests):
        runs[request.labels.get(RUN)].running.append(request)
    return runs


def render_check(found: Check, is_decided: bool = True) -> str:
    entries = sorted(found["objectives"], key=lambda entry: entry["state"] == "met")
    has_runs = len({entry["run"] for entry in entries}) > 1
    rows = [_row(entry, has_runs) for entry in entries]
    verdict = verdict_on([entry["state"] for entry in entries], any(entry["too_few"] for entry in entries))
    verdict += "" if found["complete"] else ", on incomplete data"
    notes = [f"- {_name(each, has_runs)}: {said}" for each in entries if (said := " ".join(_sentences(each)))]
    if skipped := found.get("skipped"):
        notes.append(f"- {skipped:,} rows of the files could not be read, and are not judged.")
    paragraphs = [
        f"## Laggard check: {verdict if is_decided else 'not decided, since the data is incomplete'}",
        as_text(lacking_sentences(found)),
        "\n".join(markdown_table(rows)),
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, paragraphs))


def verdict_on(states: list[State], are_few: bool) -> str:
    counts = {what: sum(state in failing for state in states) for what, failing in _FAILURES.items()}
    if parts := [f"{count} of {len(states)} {what}" for what, count in counts.items() if count]:
        return f"failed ({', '.join(parts)})"
    return "passed, on too few requests to be sure" if are_few else "passed"


def _row(entry: RunResult, has_runs: bool) -> dict[str, str]:
    return {
        "Result": RESULTS[entry["state"]] + (" (few)" if entry["too_few"] else ""),
        "Objective": as_code(entry["objective"], MAX_CHARS),
        "Run": as_code(entry["run"] or "(none)") if has_runs else "",
        "Group": as_code(entry["group"] or "(none)") if entry["by"] else "",
        "Measured": amount(entry["measured"], entry["unit"]),
        "Limit": amount(entry["limit"], entry["unit"]),
        "Count": f"{entry['total']:,} gaps" if entry["metric"] == "itl" else f"{entry['total']:,}",
        "Bad": f"{entry['bad']:,} ({share(entry['bad'] / entry['total'])})" if entry["total"] else "-",
        "Budget left": budget(entry["budget_left"]),
    }


def markdown_table(rows: list[dict[str, str]]) -> list[str]:
    """Without the columns that are empty."""
    columns = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [[row[title] for title in columns] for row in rows]
    return table([columns, *cells], text_columns=sum(title not in _FIGURES for title in columns))


def _name(entry: RunResult, has_runs: bool) -> str:
    row = _row(entry, has_runs)
    return ", ".join([row["Objective"], *(f"{key.lower()} {row[key]}" for key in ("Run", "Group") if row[key])])


def _sentences(entry: RunResult) -> Iterator[str]:
    state, ended = entry["state"], entry["completed"] + entry["failed"] + entry["cancelled"]
    if state == "no_requests":
        yield "No request counts for it, which is not a pass. Check the sources, the range and any `where`."
    if state == "not_measured":
        yield f"None of the {entry['completed']:,} completed requests has {entry['metric']}"
        yield "measured, or its median is 0," if entry["unit"] == "ratio" else "measured,"
        yield "which is not a pass. `laggard report` says what is not visible."
    if state != "no_requests":
        yield from _unfinished(entry)
    if entry["failed"] and state == "missed":
        rest = "; the measured value is of those that completed" if entry["measured"] is not None else ""
        yield f"{entry['failed']:,} of {ended:,} requests failed, which counts as bad{rest}."
    if state == "missed":
        if entry["judged_share"] is not None and entry["judged_share"] < NEARLY_ALL_JUDGED:
            yield f"{1 - entry['judged_share']:.0%} of the requests that broke the limit have no verdict."
        yield from _why(entry["why"])
    if entry["too_few"]:
        yield f"It rests on only {entry['total']:,} values, and this percentile needs {entry['needs']:,}."
    if state in ("met", "missed") and (entry["unmeasured"] or 0) * 100 >= max(entry["completed"], 1):
        yield f"{entry['unmeasured']:,} completed requests have no {entry['metric']}, and are not judged."
    window_s, covered_s = entry["window_s"], entry["covered_s"]
    if window_s and entry["total"] and covered_s is not None and covered_s < 0.9 * window_s:
        yield f"Its requests span {length(covered_s)} of its {length(window_s)}."


def _unfinished(entry: RunResult) -> Iterator[str]:
    outcomes = outcomes_of(entry)
    if entry["state"] == "unfinished":
        yield f"{unfinished_clause(outcomes)}, which is not a pass: the slowest may all be among them."
    elif mostly_unfinished(outcomes):
        yield f"{unfinished_clause(outcomes)}."
    # Some requests are running in any live range, so those alone are no news.
    elif entry["cancelled"] >= max(1, MATERIAL_SHARE * sum(outcomes.values())):
        yield f"{unfinished_clause(outcomes)}. A cancelled one is bad only if it had passed the limit."


def _why(why: Why | None) -> Iterator[str]:
    if why is None:
        yield "No cause is known; `laggard report` shows where the time went."
        return
    unserved = why["cause"] in ("failed", "cancelled", "running")
    cause, of = (f"{why['cause']} requests", "the bad") if unserved else (why["cause"], "the slow requests' time")
    inferred = ", inferred" if why["basis"] == "inferred" else ""
    yield f"Main cause: **{cause}** ({why['share']:.0%} of {of}{inferred})."
    if named := who(why, why["share"], as_code):
        yield f"Culprit: {named}."
    elif why["culprit"]:
        yield f"Most say: {as_code(why['culprit'])}."
    yield as_text(why["advice"])  # It quotes the engine's own settings.


def as_code(text: str, width: int = 120) -> str:
    """A code span. Only a backtick or a bar could break out of it, so those are replaced."""
    return f"`{clipped(text, width).replace('`', chr(39)).replace('|', '¦')}`"
