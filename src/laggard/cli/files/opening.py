"""The files of a command, narrowed by its flags."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from laggard.cli.files.flags import options_by_source
from laggard.cli.parser import settings_of
from laggard.cli.sources import selection_of
from laggard.cli.terminal import Progress, say
from laggard.diagnosis.blocks import RecordBlock
from laggard.errors import LaggardError
from laggard.files.inputs import Inputs, open_inputs
from laggard.files.load import blocks, describe_files
from laggard.records.rows import Process, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import latest, selected, within
from laggard.reports.wording import file_lines
from laggard.runtime.config.flow_rules import parse_flow_rules


class Files(NamedTuple):
    inputs: Inputs
    run: str | None
    progress: Progress
    selection: Selection

    def parts(self, time: TimeRange, to_store: bool = False) -> Iterator[tuple[RecordBlock, Records]]:
        """Each whole block, with what of it is in the time range, the run and the selection."""
        runs, processes = self.inputs.runs, list[Process]()
        for block in blocks(self.inputs, self.progress, to_store):
            chosen = block.records
            if time != TimeRange():
                if any(request.clock != "epoch" for request in chosen.requests):
                    raise LaggardError("these requests have no dates; leave out --since, --start and --end")
                chosen = within(chosen, time)
            block.processes = processes = latest(processes + chosen.processes, "processes")
            if self.run is not None:
                chosen = runs.split(chosen).get(runs.find(self.run) or "", Records())
            if self.selection != Selection():
                chosen = selected(chosen, self.selection)
            yield block, chosen
        if self.run is not None and not runs.find(self.run):
            raise runs.unknown(self.run)

    def say_notes(self) -> None:
        self.progress.clear()
        for line in file_lines(describe_files(self.inputs)):
            say(line)


@contextmanager
def open_files(args: argparse.Namespace) -> Iterator[Files]:
    options = options_by_source(args, parse_flow_rules(settings_of(args).flow))
    usual = gc.get_threshold()
    gc.set_threshold(500_000)  # Rows make no cycles, and looking for some among them slows a large log.
    try:
        with Progress() as progress, open_inputs(options, progress) as inputs:
            yield Files(inputs, args.run, progress, selection_of(args))
    finally:
        gc.set_threshold(*usual)
