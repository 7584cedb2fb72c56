"""`laggard tune`, and its layout for a terminal."""

import argparse
import json
import shlex

from laggard.cli.replaying import basis_lines, figure_rows, sample_of
from laggard.cli.sources import collector_of, objectives_of, tell_what_is_lacking, time_range
from laggard.cli.terminal import Progress, bullets, clipped, paragraphs, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.replays import GoalResult, Tuning, goal_state
from laggard.records.latency import TITLES
from laggard.reports.replay.room import room_sentence
from laggard.runtime.config.objectives import EXAMPLE, amount
from laggard.runtime.units import duration


def tune(args: argparse.Namespace) -> int:
    if not (objectives := objectives_of(args)):
        raise LaggardError(f"there is no objective to tune for; give one like --slo '{EXAMPLE}'")
    if client := collector_of(args):
        tell_what_is_lacking(client, time_range(args, client), args, on_stdout=not args.json)
    sample = sample_of(args, client)
    from laggard.reports.replay import predict, tune

    with Progress() as progress:
        found = tune.tune(predict.Predictor(sample, args.recorded_with), objectives, progress)
    print(json.dumps(found) if args.json else render_tuning(found))
    return 0 if found["met"] else 1


def render_tuning(found: Tuning) -> str:
    goals = [["Objective", "Now", "Then", ""], *map(_goal_row, found["objectives"])]
    worse = [
        f"{TITLES[each['metric']]} {each['percentile'].upper()}: {duration(each['after_ms'])}, "
        f"from {duration(each['before_ms'])}"
        for each in found["worse"]
    ]
    would = [f"{each['change']}: laggard whatif {shlex.join(each['whatif'])}" for each in found["would_meet"]]
    return paragraphs(
        _answer(found),
        table(goals),
        table(figure_rows(found["measured_ms"], found["latency_ms"])) if found["set"] else [],
        ["What gets worse:", *bullets(worse)] if worse else [],
        wrapped(room_sentence(found)),
        ["Each of these would meet them:", *bullets(would)] if would else [],
        [*basis_lines(found), *bullets([*found["replay_notes"], *found["notes"]])],
    )


def _answer(found: Tuning) -> list[str]:
    if found["declined"]:
        opening = "The objectives are met today." if found["met"] else "The replay cannot say what would meet them."
        return wrapped(f"{opening} {found['declined']}")
    if not found["set"]:
        return [
            "The objectives are met today, so change nothing." if found["met"] else "No setting meets the objectives."
        ]
    now = found["flags_now"]
    changes = [f"--{name} (now {str(now[name]).lower()})" for name in found["set"] if name in now]
    opening = "This meets the objectives" if found["met"] else "No setting meets the objectives. This comes closest"
    to_drop = [f"  Take away --{name}" for name, value in found["set"].items() if value is False]
    return [
        *wrapped(f"{opening}, by changing {' and '.join(changes)}:"),
        *[f"  {found['paste']}"] * bool(found["paste"]),
        *to_drop,
    ]


def _goal_row(goal: GoalResult) -> list[str]:
    name = f"{goal['objective']}: {goal['group']}" if goal["group"] else goal["objective"]
    now, then = (amount(value, goal["unit"]) for value in (goal["measured"], goal["predicted"]))
    return [clipped(name, 60), now, then, goal_state(goal)]
