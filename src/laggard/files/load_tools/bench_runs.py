"""Reads the layout that vLLM's and SGLang's benchmarks share: one object a run, alone, one a line or in an array."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from laggard.files.file import File, Row
from laggard.files.json_values import ObjectKeys, json_items
from laggard.files.label import label
from laggard.files.load_tools.bench_lists import LISTS, calls_of
from laggard.files.load_tools.results import Results, only_summary


def is_run(keys: ObjectKeys) -> bool:
    if keys.whole:
        return "ttfts" in keys.names or {"completed", "request_throughput"} <= keys.names
    return not keys.names.isdisjoint({*LISTS, "generated_texts", "completed", "tokenizer_id"})


def read_runs(file: File, save_detail: str) -> Iterator[Row]:
    """`save_detail` tells how to make the tool write its lists."""
    items = json_items(file)
    first = list(islice(items, 2))
    results, detailed = Results(file), False
    runs_by_note: dict[str, list[str]] = {}
    for position, (where, run) in enumerate(chain(first, items)):
        if not isinstance(run, dict):
            file.skip(where, "not a run")
            continue
        name = _name(position, run) if len(first) > 1 else ""
        if run.get("ttfts") is None and run.get("latencies") is None:
            notes = [f"Left out, since it holds only a summary; {save_detail}."]
        else:
            detailed, notes = True, []
            for call in calls_of(file, run, name, notes):
                yield from results.rows(call.request, call.timing)
            if "ttfts" not in run and "output_throughput" in run:
                notes.append(f"Only end to end was saved. For first tokens and gaps, {save_detail}.")
        for note in notes:
            runs_by_note.setdefault(note, []).append(str(position))
    if not detailed:
        raise only_summary(file, save_detail)
    for note, runs in runs_by_note.items():
        about = f"Run{'s' if len(runs) > 1 else ''} {', '.join(runs)}: " if len(first) > 1 else ""
        file.notes.append(about + note)


def _name(position: int, run: dict[str, Any]) -> str:
    rate, limit = run.get("request_rate"), run.get("max_concurrency")
    parts = [str(position), label(run.get("label") or run.get("tag"))[:40]]
    if isinstance(rate, int | float) and 0 < rate < 1e9:
        parts.append(f"{rate:g}/s")
    if isinstance(limit, int) and 0 < limit < 1e9:
        parts.append(f"concurrency {limit}")
    return " ".join(filter(None, parts))
