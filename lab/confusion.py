"""Asks whether Laggard names each fault that the lab injected."""

import json
from collections.abc import Collection
from pathlib import Path

from lab.matrix import Matrix
from lab.record import FAILED, NOT_LIVE
from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report


def report_on(folder: Path, keep: Collection[str] | None = None) -> dict:
    """As `laggard report` gives it; with `keep`, of those requests only."""
    records = read_recordings([folder])
    kept = [request for request in records.requests if keep is None or request.id in keep]
    records.verdicts, records.requests = list(diagnose(records, kept)), kept
    return build_report(summarize(records, TimeRange()))


def judge(out: Path) -> bool:
    files, live = Matrix(), Matrix()
    for folder in sorted(labels.parent for labels in out.rglob("labels.json")):
        files.add(folder)
        if "judged_after_s" in json.loads((folder / "labels.json").read_text()) and folder.name not in NOT_LIVE:
            live.add(folder, live=True)
    print(f"\n{files.render()}")
    if live.marks["right cause"]:
        print(f"\nStored live: right cause {live.figure('right cause'):.1%} of {len(live.marks['right cause'])}")
    for name in ("uniform_lengths", "mixed_lengths"):
        for labels in sorted(out.rglob(f"{name}/labels.json")):
            report = report_on(labels.parent)
            ratio = report["latency_ms"]["e2e"]["p99_over_p50"]
            print(f"{name}: P99/P50 {ratio:.1f}, the tail follows {report['tail']['follows']}")
    for file in (failed := sorted(out.rglob(FAILED))):
        print(f"NOT RECORDED {file.parent.relative_to(out)}: see {file}")
    return not files.missed() and not failed
