"""What `whatif` and `tune` share: the sample that they replay, and how they show its figures."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from laggard.cli.extras import require_readers
from laggard.cli.sources import selection_of, time_range
from laggard.cli.terminal import Progress, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.replays import Basis, Measured, Predicted
from laggard.records.latency import MAIN_LATENCIES, SHORT_TITLES, TITLES
from laggard.records.selection import Selection
from laggard.runtime.client import Client
from laggard.runtime.units import number, several

if TYPE_CHECKING:
    from laggard.diagnosis.replay.sample import Sample


def whole_engines(args: argparse.Namespace) -> Selection:
    selection = selection_of(args)
    if selection.pairs().keys() - {"model", "replica"}:
        raise LaggardError("a replay needs all the load of an engine, so --only takes a model or a replica here")
    return selection


def sample_of(args: argparse.Namespace, client: Client | None) -> "Sample":
    """Without a `client`, of the files."""
    require_readers()
    from laggard.cli.files.opening import open_files
    from laggard.diagnosis.replay.sample import SampleBuilder
    from laggard.reports.replay.packing import unpack

    selection, time = whole_engines(args), time_range(args, client)
    if client:
        return unpack(client.get("replay_sample", **time._asdict(), **selection.pairs()))
    with open_files(args) as files, Progress() as progress:
        builder = SampleBuilder(time.end_ns)
        for block, chosen in files.parts(time):
            builder.take(block, chosen)
        files.say_notes()
        progress("learning what steps cost")
        return builder.sample()


def basis_lines(basis: Basis) -> list[str]:
    errors = ", ".join(f"{SHORT_TITLES[metric]} {error:+.0%}" for metric, error in basis["replay_error"].items())
    return wrapped(
        f"Replayed {basis['replayed']:,} completed requests on {several(basis['replicas_now'], 'replica')}, through "
        f"{basis['engine']}'s scheduler. With nothing changed, the replay's P99 is off by: {errors}."
    )


def figure_rows(measured: Mapping[str, Measured], predicted: Mapping[str, Predicted]) -> list[list[str]]:
    rows = [["ms", "P50 now", "P50 then", "P99 now", "P99 then", "Range of P99"]]
    for metric in (each for each in MAIN_LATENCIES if each in measured or each in predicted):
        now, then = measured.get(metric), predicted.get(metric)
        cells = [each and each["p50"] for each in (now, then)] + [each and each["p99"] for each in (now, then)]
        spread = " to ".join(map(number, then["p99_range"])) if then else "-"
        rows.append([TITLES[metric], *(number(ms) if isinstance(ms, float) else "-" for ms in cells), spread])
    return rows
