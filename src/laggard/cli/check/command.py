"""`laggard check`."""

import argparse
import json
from collections import defaultdict

from laggard.cli.check.text import render_check
from laggard.cli.parser import settings_of
from laggard.cli.sources import collector_of, dropped_in, incomplete, time_range, wait_until_stored
from laggard.errors import LaggardError
from laggard.records.answers.objectives import Check, Checked, RangeResult, RunResult, outcomes_of
from laggard.records.losses import lost_requests
from laggard.records.objectives import Objective
from laggard.records.outcomes import not_ended
from laggard.records.rows import RUN, Records
from laggard.runtime.client import Client
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.objectives.parse import EXAMPLE


def check(args: argparse.Namespace) -> int:
    objectives = list(dict.fromkeys(map(parse_objective, settings_of(args).slo)))
    if not objectives:
        raise LaggardError(f"there is no objective to check; give one like --slo '{EXAMPLE}'")
    client = collector_of(args)
    checked = _of_collector(client, objectives, args) if client else _of_files(objectives, args)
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
