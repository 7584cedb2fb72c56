"""Holds verdicts against labels, and prints the confusion matrix."""

import json
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from laggard.cli.terminal import table
from laggard.diagnosis import diagnose
from laggard.diagnosis.causes import BY_NAME
from laggard.files.recording.read import read_recordings
from laggard.records.rows import Verdict
from laggard.records.verdicts import DIVIDED, UNEXPLAINED, charges_of

HARM_MS = 200
BACKLOG_NS = 2 * 10**9
SIZED = ("gc_pause", "host_stall", "straggler")
SHARED_LOAD = ("queueing", "prefill_stall", "batch_size")  # Injected load harms in all of these ways.
METRICS = {None: "e2e", "ttft": "ttft", "gap": "max_gap"}  # From a window's name to a verdict's.
TARGETS = {
    "right cause": (0.98, 1),
    "right culprit": (0.96, 1),
    "wrong and marked measured": (0, 0.005),
    "bystanders given a fault": (0, 0.003),
    "unexplained when healthy": (0, 0.10),
    "of TTFT, unexplained when healthy": (0, 1),
    "size error": (0, 0.10),
    "own work when healthy": (0.60, 1),
    "few empty steps": (1, 1),
    "verdicts that add up": (1, 1),
    "verdicts stored within 10 s": (1, 1),
    "right cause, by its name alone": (0, 1),
}
# How marks make a figure, if not by their mean. Each healthy run gives one mark, and the worst counts.
_SUMMARIES = {
    "size error": statistics.median,
    "own work when healthy": statistics.median,
    "unexplained when healthy": max,
    "of TTFT, unexplained when healthy": max,
}
_COLUMNS = {
    "right cause": "Cause",
    "right culprit": "Culprit",
    "wrong and marked measured": "Sure, wrong",
    "bystanders given a fault": "Accused",
    "unexplained when healthy": "Unexplained",
    "of TTFT, unexplained when healthy": "of TTFT",
}


@dataclass
class Score:
    marks: defaultdict[str, list] = field(default_factory=lambda: defaultdict(list))

    def figure(self, name: str) -> float:
        return _SUMMARIES.get(name, statistics.fmean)(self.marks[name])

    def missed(self) -> list[str]:
        return [
            name for name, (low, high) in TARGETS.items() if self.marks[name] and not low <= self.figure(name) <= high
        ]


@dataclass
class Row(Score):
    """One recording."""

    setup: str = ""
    main_causes: Counter = field(default_factory=Counter)  # Of its victims.
    accused: Counter = field(default_factory=Counter)  # What its bystanders were given.

    def add(self, labels: dict, verdicts: dict[str, Verdict]) -> None:
        if "judged_after_s" in labels:
            self.marks["verdicts stored within 10 s"].append(labels["judged_after_s"] <= 10)
        if not labels["windows"]:
            self._healthy([verdicts[name] for name, label in labels["requests"].items() if label["role"] != "injected"])
        for request_id, label in labels["requests"].items():
            verdict, windows = verdicts[request_id], [labels["windows"][index] for index in label["windows"]]
            parts = [verdict.own_ms, *verdict.cause_ms]
            self.marks["verdicts that add up"].append(min(parts) >= 0 and abs(sum(parts) - verdict.latency_ms) < 1)
            if label["role"] == "injected" and not label.get("victim"):
                continue
            # A fault that cost it less than it loses to others anyway is not its main cause.
            least_ms = max(HARM_MS, label.get("usual_loss_ms", 0))
            if windows and min(max(label["injected_ms"].values()), label["excess_ms"] or 0) >= least_ms:
                self._victim(verdict, label, windows)
            elif not windows and not any(0 <= label["send"] - w["end"] < BACKLOG_NS for w in labels["windows"]):
                self._bystander(verdict)

    def _healthy(self, verdicts: list[Verdict]) -> None:
        self.marks["own work when healthy"] += [each.own_ms / each.latency_ms for each in verdicts]
        for name, metric in (("unexplained when healthy", "e2e"), ("of TTFT, unexplained when healthy", "ttft")):
            if total_ms := sum(getattr(each, DIVIDED[metric][0]) or 0 for each in verdicts):
                self.marks[name].append(sum(_parts(each, metric).get(UNEXPLAINED, 0) for each in verdicts) / total_ms)

    def _bystander(self, verdict: Verdict) -> None:
        large = {cause for metric in DIVIDED for cause, ms in _parts(verdict, metric).items() if ms >= HARM_MS}
        faults = sorted(large.intersection(BY_NAME).difference(SHARED_LOAD))
        self.accused.update(faults)
        self.marks["bystanders given a fault"].append(bool(faults))

    def _victim(self, verdict: Verdict, label: dict, windows: list[dict]) -> None:
        main = _main_charge(verdict, next(filter(None, (window.get("metric") for window in windows)), None))
        cause = main["cause"]
        right = [w for w in windows if cause in w["expect"] or (cause in SHARED_LOAD and _blames(main, w))]
        self.main_causes[cause + "!" * (not right)] += 1
        self.marks["right cause"].append(bool(right))
        self.marks["right cause, by its name alone"].append(any(cause in w["expect"] for w in windows))
        self.marks["wrong and marked measured"].append(not right and main.get("basis") == "measured")
        if any(window["culprit"] for window in right or windows):
            self.marks["right culprit"].append(any(_blames(main, window) for window in right))
        kind = windows[0]["cause"]
        if kind in SIZED and all(window["exact"] and window["cause"] == kind for window in windows):
            charged = sum(ms for name, ms in _parts(verdict, "e2e").items() if name in windows[0]["expect"])
            self.marks["size error"].append(abs(charged / label["injected_ms"][kind] - 1))


@dataclass
class Matrix(Score):
    rows: dict[str, Row] = field(default_factory=dict)
    unharmed: list[str] = field(default_factory=list)  # Their fault made no victim, so they prove nothing.

    def add(self, folder: Path, live: bool = False) -> None:
        """`live` takes the verdicts that the collector stored, which had no client's times."""
        labels = json.loads((folder / "labels.json").read_text())
        if live and "judged_after_s" not in labels:  # No collector saw it.
            return
        records = read_recordings([folder])
        name = f"{folder.parent.name}/{folder.name}" if folder.name in self.rows else folder.name
        row = self.rows[name] = Row(setup=labels.get("setup", ""))
        row.add(labels, {each.id: each for each in (records.verdicts if live else diagnose(records))})
        if "most_steps" in labels:
            row.marks["few empty steps"].append(len(records.steps) <= labels["most_steps"])
        if labels["windows"] and not row.main_causes:
            self.unharmed.append(name)
        for figure, marks in row.marks.items():
            self.marks[figure] += marks

    def render(self) -> str:
        causes = [["Victims of", "by their main cause (! is wrong)"]]
        scores, others = [["Run", "Setup", *_COLUMNS.values(), ""]], []
        for name, row in self.rows.items():
            missed = row.missed()
            cells = [f"{row.figure(c):.1%}" + "!" * (c in missed) if row.marks[c] else "" for c in _COLUMNS]
            scores.append([name, row.setup, *cells, "MISSED" if missed else ""])
            others += [f"{name} missed {c}: {row.figure(c):.1%}" for c in missed if c not in _COLUMNS]
            if row.main_causes or row.accused or name in self.unharmed:
                accused = f"; bystanders were given {_counted(row.accused)}" if row.accused else ""
                causes.append([name, (_counted(row.main_causes) or "no victims") + accused])
        figures = [
            [name, f"{self.figure(name):.1%}", f"of {len(self.marks[name])}", "MISSED" * (name in self.missed())]
            for name in TARGETS
            if self.marks[name]
        ]
        return "\n".join(
            [*table(causes, text_columns=2), "", *table(scores, text_columns=2), *others, "", *table(figures)]
        )


def _counted(counts: Counter) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def _parts(verdict: Verdict, metric: str) -> dict[str, float]:
    return dict(zip(verdict.causes, getattr(verdict, DIVIDED[metric][1]), strict=False))


def _main_charge(verdict: Verdict, metric: str | None) -> dict:
    charges = charges_of(verdict)
    if not metric:
        return (charges or [{"cause": "none"}])[0]
    parts = {cause: ms for cause, ms in _parts(verdict, METRICS[metric]).items() if ms}
    cause = max(parts, key=parts.get, default="none")
    return next((charge for charge in charges if charge["cause"] == cause), {"cause": cause})


def _blames(charge: dict, window: dict) -> bool:
    """Where the truth has a subject and someone to blame, both must be right."""
    truth, named = dict(window["culprit"]), (charge.get("culprits") or [{}])[0]
    if truth.pop("leg", named.get("leg")) != named.get("leg"):
        return False
    if "subject" in truth:
        is_right = truth.pop("subject") == charge.get("subject")
        if not (is_right and truth):
            return is_right
    return (
        named.get("request") in truth.get("requests", ())
        or named.get("rank") in truth.get("ranks", ())
        or any(f"(pid {pid})" in named.get("process", "") for pid in truth.get("pids", ()))
        or any(key in truth and named.get(key) == truth[key] for key in ("rank", "process", "replica"))
    )
