"""`laggard slo suggest`."""

import argparse
import json

from laggard.cli.sources import collector_of, tell_what_is_lacking, time_range
from laggard.records.answers.objectives import Suggestion
from laggard.records.counting import BASELINE_DAYS
from laggard.records.times import DAY
from laggard.runtime.escaping import plain


def slo_suggest(args: argparse.Namespace) -> int:
    if client := collector_of(args):
        span = time_range(args, client, BASELINE_DAYS * DAY)
        tell_what_is_lacking(client, span, args, on_stdout=False)
        found: Suggestion = client.get("suggest", **span._asdict())
    else:
        found = _of_files(args)
    print(json.dumps(found) if args.json else _render(found))
    return 0


def _of_files(args: argparse.Namespace) -> Suggestion:
    from laggard.cli.files.opening import open_files
    from laggard.reports.objectives.suggest import Baseline, suggest

    span, baseline = time_range(args), Baseline()
    with open_files(args) as files:
        for _, chosen in files.parts(span):
            baseline.add(chosen.requests)
        files.say_notes()
    return suggest(*baseline.result())


def _render(found: Suggestion) -> str:
    """All of it is TOML, so it can be the start of a config file."""
    said = [f"Too little data. {line}" for line in found["too_little"]] + found["notes"]
    comments = [f"# {plain(line)}" for line in said]
    if not found["objectives"]:
        return "\n".join(["# No objective can be suggested.", *comments])
    first = f"# From {found['requests']:,} requests, which met these on each day, with a quarter to spare."
    return "\n".join([first, *comments, found["toml"], "", "# Or as flags:", f"#   {found['flags']}"])
