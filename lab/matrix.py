"""Holds verdicts against labels, and prints the confusion matrix."""

import json
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from laggard.cli.terminal import table
from laggard.diagnosis import diagnose, story
from laggard.diagnosis.causes import BY_NAME
from laggard.files.recording.read import read_recordings

HARM_MS = 200
BACKLOG_NS = 2 * 10**9
SIZED = ("gc_pause", "host_stall", "straggler")
SHARED_LOAD = ("queueing", "prefill_stall", "batch_size")  # Injected load harms in all of these ways.
TARGETS = {
    "right cause": (0.97, 1),
    "right culprit": (0.95, 1),
    "bystanders given a fault": (0, 0.005),
    "size error": (0, 0.10),
    "own work when healthy": (0.60, 1),
    "verdicts that add up": (1, 1),
    "verdicts stored within 10 s": (1, 1),
    "right cause, by its name alone": (0, 1),
}


@dataclass
class Matrix:
    cells: defaultdict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))
    marks: defaultdict[str, list] = field(default_factory=lambda: defaultdict(list))

    def add(self, folder: Path, live: bool = False) -> None:
        """`live` takes the verdicts that the collector stored, which had no client's times."""
        labels, records = json.loads((folder / "labels.json").read_text()), read_recordings([folder])
        verdicts = {each.id: story.explain(each) for each in (records.verdicts if live else diagnose(records))}
        if labels["windows"]:
            self.cells[folder.name].update()
        if "judged_after_s" in labels:
            self.marks["verdicts stored within 10 s"].append(labels["judged_after_s"] <= 10)
        for request_id, label in labels["requests"].items():
            verdict, windows = verdicts[request_id], [labels["windows"][index] for index in label["windows"]]
            parts = [verdict["own_ms"], *(cause["ms"] for cause in verdict["causes"])]
            self.marks["verdicts that add up"].append(min(parts) >= 0 and abs(sum(parts) - verdict["latency_ms"]) < 1)
            if label["role"] == "injected":
                continue
            if not labels["windows"]:
                self.marks["own work when healthy"].append(verdict["own_ms"] / verdict["latency_ms"])
            if windows and min(max(label["injected_ms"].values()), label["excess_ms"] or 0) >= HARM_MS:
                self._victim(folder.name, verdict, label, windows)
            elif not windows and not any(0 <= label["send"] - w["end"] < BACKLOG_NS for w in labels["windows"]):
                faults = (c for c in verdict["causes"] if c["cause"] in BY_NAME and c["cause"] not in SHARED_LOAD)
                self.marks["bystanders given a fault"].append(any(cause["ms"] >= HARM_MS for cause in faults))

    def _victim(self, scenario: str, verdict: dict, label: dict, windows: list[dict]) -> None:
        main = (verdict["causes"] or [{"cause": "none"}])[0]
        named = (main.get("culprits") or [{}])[0]
        right = [w for w in windows if main["cause"] in w["expect"] or (main["cause"] in SHARED_LOAD and _is(named, w))]
        self.cells[scenario][main["cause"] + "!" * (not right)] += 1
        self.marks["right cause"].append(bool(right))
        self.marks["right cause, by its name alone"].append(any(main["cause"] in w["expect"] for w in windows))
        if any(window["culprit"] for window in right or windows):
            self.marks["right culprit"].append(any(_is(named, window) for window in right))
        kind = windows[0]["cause"]
        if kind in SIZED and all(window["exact"] and window["cause"] == kind for window in windows):
            charged = sum(cause["ms"] for cause in verdict["causes"] if cause["cause"] in windows[0]["expect"])
            self.marks["size error"].append(abs(charged / label["injected_ms"][kind] - 1))

    def figure(self, name: str) -> float:
        is_median = name in ("size error", "own work when healthy")
        return (statistics.median if is_median else statistics.fmean)(self.marks[name])

    def missed(self) -> list[str]:
        return [
            name for name, (low, high) in TARGETS.items() if self.marks[name] and not low <= self.figure(name) <= high
        ]

    def render(self) -> str:
        rows = [["Victims of", "by their main cause (! is wrong)"]]
        rows += [
            [name, ", ".join(f"{cause} {n}" for cause, n in row.most_common()) or "no victims"]
            for name, row in self.cells.items()
        ]
        figures = [
            [name, f"{self.figure(name):.1%}", f"of {len(self.marks[name])}", "MISSED" * (name in self.missed())]
            for name in TARGETS
            if self.marks[name]
        ]
        return "\n".join([*table(rows, text_columns=2), "", *table(figures)])


def _is(named: dict, window: dict) -> bool:
    truth = window["culprit"]
    return (
        named.get("request") in truth.get("requests", ())
        or any(f"(pid {pid})" in named.get("process", "") for pid in truth.get("pids", ()))
        or any(key in truth and named.get(key) == truth[key] for key in ("rank", "process"))
    )
