"""Has the engine's venv play the scenarios, and makes recordings of them through the agent's own join."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lab.engine import _QUIET, VLLM
from lab.process import clean_environment
from lab.sim.plan import EPOCH_NS, REPLICA, TENANT_HEADER
from lab.sim.scenarios import SCENARIOS
from laggard.agent.clock import Clock
from laggard.agent.join import Join
from laggard.agent.listener import _decode_whole
from laggard.agent.service import HEARTBEAT_NS
from laggard.agent.source import Source
from laggard.agent.traces import TracePicker
from laggard.files.recording.write import write_recording
from laggard.records import wire
from laggard.records.rows import TABLES, Process, Records
from laggard.records.summary import TimeRange

ROOT = Path(__file__).parents[2]


def record(out: Path, seed: int, only: Collection[str] = ()) -> None:
    """A folder for each scenario, and one for its twin."""
    if unknown := set(only) - SCENARIOS.keys():
        raise SystemExit(f"No scenario is named {', '.join(sorted(unknown))}. There are: {', '.join(SCENARIOS)}.")
    with tempfile.TemporaryDirectory() as played:
        in_engines_venv("lab.sim.play", played, str(seed), *(only or SCENARIOS))
        for lines in sorted(Path(played).glob("*.wire")):
            folder = out / lines.stem
            if (folder / "labels.json").exists():  # An earlier run of this seed.
                shutil.rmtree(folder)
            write(joined(lines), folder)
            shutil.move(lines.with_suffix(".labels"), folder / "labels.json")


def in_engines_venv(module: str, folder: str, *arguments: str) -> None:
    environment = _QUIET | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
        "PYTHONHASHSEED": "0",
        "HF_HUB_OFFLINE": "1",
        "VLLM_PLUGINS": "",
        wire.SOCKET_ENV: f"{folder}/never-opened.sock",
        wire.REPLICA_ENV: REPLICA,
        wire.TENANT_HEADER_ENV: TENANT_HEADER,
    }
    command = [VLLM.with_name("python"), "-m", module, folder, *arguments]
    subprocess.run(command, env=clean_environment(**environment), check=True)


def joined(path: Path) -> Records:
    now_ns = beat_ns = 0
    join = Join(Clock(lambda: now_ns, lambda: now_ns + EPOCH_NS, lambda: 0), TracePicker(1, 10**6), {})
    sources: dict[int, Source] = {}

    def heartbeat(everything: bool = False) -> None:
        join.settle(everything)
        join.records.processes += [replace(source.process, t_ns=now_ns + EPOCH_NS) for source in join.sources]

    for line in path.read_bytes().splitlines():
        time, pid, events = line.split(b" ", 2)
        now_ns, pid = int(time), int(pid)
        if pid not in sources:
            sources[pid] = Source(Process(now_ns + EPOCH_NS, "", REPLICA, host=REPLICA, pid=pid))
        for pair in _decode_whole(events):
            join.take(sources[pid], pair.event)
        if now_ns - beat_ns >= HEARTBEAT_NS:
            beat_ns = now_ns
            heartbeat()
    heartbeat(everything=True)
    return join.records


def write(records: Records, folder: Path) -> None:
    def rows(table: str, time: TimeRange) -> list:
        held = (row for row in getattr(records, table) if time.holds(getattr(row, TABLES[table].time)))
        return sorted(held, key=TABLES[table].identity)

    write_recording(folder, rows, TimeRange(EPOCH_NS, 2 * EPOCH_NS))
