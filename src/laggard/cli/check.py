"""`laggard check`."""

import argparse
import json
from collections import defaultdict

from laggard.cli.check_text import render_check
from laggard.cli.parser import settings_of
from laggard.cli.sources import collector_of, time_range
from laggard.client import Client
from laggard.errors import LaggardError
from laggard.objectives import parse_objective, window_text
from laggard.objectives.parse import EXAMPLE
from laggard.records import Json
from laggard.records.objectives import Objective
from laggard.records.outcomes import not_ended
from laggard.records.rows import OUTCOMES, RUN, Records


def check(args: argparse.Namespace) -> int:
    objectives = list(dict.fromkeys(map(parse_objective, settings_of(args).slo)))
    if not objectives:
        raise LaggardError(f"there is no objective to check; give one like --slo '{EXAMPLE}'")
    client = collector_of(args)
    found = _of_collector(client, objectives, args) if client else _of_files(objectives, args)
    found = {"passed": all(entry["state"] == "met" for entry in found["objectives"]), **found}
    print(json.dumps(found) if args.json else render_check(found))
    return 0 if found["passed"] else 1


def asked_range(args: argparse.Namespace, default_ns: int | None) -> Json:
    """A route's parameters. The range is `default_ns` long, unless a flag says where it begins."""
    span = time_range(args)
    if default_ns is None or args.since is not None or args.start:
        return span._asdict()
    if args.end:
        return span._replace(start_ns=max(0, span.end_ns - default_ns))._asdict()
    return {"since": window_text(default_ns)}


def _of_collector(client: Client, objectives: list[Objective], args: argparse.Namespace) -> Json:
    entries = []
    for objective in objectives:
        groups = client.get("check", slo=objective.text, **asked_range(args, objective.over_ns))["groups"]
        entries += [entry | {"run": None} for entry in groups]
    return {"objectives": entries}


def _of_files(objectives: list[Objective], args: argparse.Namespace) -> Json:
    from laggard.cli.files import open_files
    from laggard.files.load import describe_files
    from laggard.reports.columns import Scratch
    from laggard.reports.objectives_files import ObjectiveTally

    span = time_range(args, of_files=True)
    with open_files(args) as files, Scratch() as scratch:
        runs: defaultdict[str | None, list[ObjectiveTally]] = defaultdict(
            lambda: [ObjectiveTally(objective, scratch) for objective in objectives]
        )
        for block, chosen in files.parts(span):
            for name, part in _by_run(chosen).items():
                for tally in runs[name]:
                    tally.add(block, part)
        names: list[str | None] = [name for name in files.inputs.runs.names if name in runs]
        names += [name for name in runs if name not in names]
        entries = []
        for place in range(len(objectives)):
            own = [entry | {"run": name} for name in names for entry in runs[name][place].entries()]
            # A run of another model is no failure of an objective for this one.
            entries += [each for each in own if any(each[outcome] for outcome in OUTCOMES)] or own[-1:]
        files.say_notes()
        return {"objectives": entries, **describe_files(files.inputs)}


def _by_run(records: Records) -> dict[str | None, Records]:
    """Flows belong to no run."""
    runs: defaultdict[str | None, Records] = defaultdict(lambda: Records(traces=records.traces))
    runs[None].flows = records.flows
    for request in records.requests:
        runs[request.labels.get(RUN)].requests.append(request)
    for request in not_ended(records.running, records.requests):
        runs[request.labels.get(RUN)].running.append(request)
    return runs
