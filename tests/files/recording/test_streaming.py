"""A recording is read in blocks and diagnosed in windows, and gives what it gives when it is read whole."""

import gzip
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from laggard.diagnosis import blocks, diagnose, story
from laggard.errors import LaggardError
from laggard.files.recording import index, steps, windows
from laggard.files.recording.read import read_recordings
from laggard.records.rows import Pause, Records
from laggard.records.times import SECOND
from laggard.runtime.temporary import temporary_database
from tests.support.compare import assert_same_report
from tests.support.engine_model import Engine, Job, gpu_samples, host_samples, ns
from tests.support.recordings import laps, write_lines

SMALL = {"BLOCK_BYTES": 10_000, "MIN_WINDOW_NS": 3 * SECOND, "CONTEXT_NS": SECOND}
SECONDS, SPELL = 36, (22_000, 99_000)  # The fault lasts for several windows, and to the end.
FIGURES = ("requests", "first_ns", "last_ns", "latency_ms", "shapes", "mean_ms", "tail_mean_ms", "ranks", "gpus")


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink():
        for name, value in SMALL.items():
            monkeypatch.setattr(index if hasattr(index, name) else windows, name, value)
        monkeypatch.setattr(steps, "STEPS_AT_ONCE", 50)

    return shrink


def explained(cli, folder, *flags):
    return [json.loads(line) for line in cli("explain", folder, *flags or ["--all"], "--json").out.splitlines()]


def test_blocks_and_the_order_of_lines_change_no_figure(cli, tmp_path, small_blocks):
    # Without `submitted`, each request's time in collectives is added up from steps in several blocks.
    parts = (replace(lap, requests=[replace(r, submitted_ns=None) for r in lap.requests]) for lap in laps(2, seconds=8))
    folder = write_lines(tmp_path / "run", parts)
    whole = cli("report", folder, "--json").json()
    assert whole["latency_ms"]["collective"]["count"] == whole["requests"]

    small_blocks()
    in_order = cli("report", folder, "--json").json()
    assert_same_report({key: in_order[key] for key in FIGURES}, {key: whole[key] for key in FIGURES})
    assert [rank["rank"] for rank in in_order["ranks"]] == [0, 1]
    assert in_order["latency_ms"] == whole["latency_ms"]

    for path in list(folder.glob("*.gz")):
        lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        random.Random(0).shuffle(lines)
        path.with_suffix("").write_bytes(b"".join(lines + lines[:3]))
        path.unlink()
    assert cli("report", folder, "--json").json() == in_order


def test_the_rows_in_memory_do_not_grow_with_a_recording(cli, tmp_path, small_blocks, monkeypatch):
    held, select = [], index.Index._select

    def noted(*arguments, **options):
        rows = select(*arguments, **options)
        held.append(len(rows))
        return rows

    def noted_diagnosis(evidence, requests, experience):
        held.append(len(evidence.steps) + len(evidence.ranks))
        return diagnose(evidence, requests, experience)

    small_blocks()
    monkeypatch.setattr(index.Index, "_select", noted)
    monkeypatch.setattr(blocks, "diagnose", noted_diagnosis)
    folder = write_lines(tmp_path / "run", laps(8, seconds=6))
    assert cli("report", folder).code == 0
    most, records = max(held), read_recordings([folder])
    assert most < (len(records.steps) + len(records.ranks)) / 3


def lasting(factor, rank=None, **engine):
    return Engine(SECONDS, rate=4, slow=[(*SPELL, factor, rank)], **engine).run()


def hot_gpu():
    hot = gpu_samples(2, SPELL, [1], SECONDS + 3, sm_clock_mhz=1200, throttle_mask=0x20)
    return replace(lasting(1.5, rank=1, ranks=2, collectives=False), gpus=hot)


def neighbour():
    return replace(lasting(2), host=host_samples("worker0", SPELL, SECONDS + 3, waiting=0.5, rival="gzip (pid 9)"))


def off_its_gpu():
    gpus = gpu_samples(1, SPELL, [0], SECONDS + 9, utilization_percent=0)
    gpus = [replace(each, utilization_percent=90) if each.utilization_percent is None else each for each in gpus]
    return replace(lasting(5), steps=[], ranks=[], gpus=gpus)


def lost_cache():
    early = [Job(f"hit{n}", n * 90, 8000, 3, "fjord", computed=7900) for n in range(30)]
    late = [Job(f"miss{n}", 3000 + n * 700, 8000, 3, "fjord") for n in range(45)]
    records = Engine(SECONDS, rate=2, jobs=early + late).run()
    for request in records.requests:
        request.cached_tokens = 7900 if request.id.startswith("hit") else 0
    return records


def one_long_request():
    """It meets a collection in its first window, and ends many windows later."""
    records = Engine(SECONDS, rate=0.5, jobs=[Job("long", 1000, 50, 3000)], stops=[(2000, 5000)]).run()
    return replace(records, pauses=[Pause("engine", "gc", ns(2000), ns(7000))])


def long_backlog():
    """The queue that a collection leaves stands for several windows."""
    steady = [Job(f"steady{n}", 100 * n, 20, 40) for n in range(200)]
    records = Engine(SECONDS, rate=0.001, slots=4, jobs=steady, stops=[(3000, 2500)]).run()
    return replace(records, pauses=[Pause("engine", "gc", ns(3000), ns(5500))])


def lost_ms(verdicts):
    """By cause, and by what was behind a cause."""
    ms = Counter()
    for charge in (charge for verdict in verdicts for charge in verdict["causes"]):
        ms[charge["cause"]] += charge["ms"]
        if "behind" in charge:
            ms[f"behind: {charge['behind']['cause']}"] += charge["behind"]["ms"]
    return ms


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (hot_gpu, "gpu_throttling"),
        (neighbour, "noisy_neighbour"),
        (off_its_gpu, "cpu_fallback"),
        (lost_cache, "prefix_cache_miss"),
        (one_long_request, "gc_pause"),
        (long_backlog, "behind: gc_pause"),
    ],
)
def test_evidence_from_other_windows_is_not_lost(cli, tmp_path, small_blocks, fault, cause):
    records = fault()
    whole = lost_ms(map(story.explain, diagnose(records)))
    assert whole[cause] > 3000
    small_blocks()
    assert lost_ms(explained(cli, write_lines(tmp_path / "run", [records])))[cause] == pytest.approx(whole[cause], 0.03)


def test_a_verdict_is_the_same_whichever_others_are_asked_for(cli, tmp_path, small_blocks):
    small_blocks()
    folder = write_lines(tmp_path / "run", laps(3, seconds=6))
    last = explained(cli, folder)[-1]
    assert explained(cli, folder, "--id", last["id"]) == [last]


def test_a_log_is_joined_with_a_recording_and_a_changed_request_is_judged_again(cli, tmp_path, small_blocks):
    [records] = laps(1, seconds=8)
    records.requests = [replace(each, observer="server", sources=["recorder"]) for each in records.requests]
    records.verdicts = [replace(verdict, version=1) for verdict in diagnose(records)]
    seen = records.requests[5]
    (log := tmp_path / "log.csv").write_text(f"id,start,end\n{seen.id},{seen.start_ns - 10**7},{seen.end_ns}\n")
    small_blocks()
    verdicts = explained(cli, write_lines(tmp_path / "run", [records]), log, "--all")
    assert len(verdicts) == len(records.requests)
    [again] = [each for each in verdicts if each["version"] != 1]
    assert again["latency_ms"] == pytest.approx((seen.end_ns - seen.start_ns) / 1e6 + 10, abs=0.01)


def test_runs_of_a_recording_keep_their_own_readings(cli, tmp_path, small_blocks):
    def of_run(number, lap):
        return replace(lap, requests=[replace(each, labels={"run": f"r{number}"}) for each in lap.requests])

    def readings():
        return [(run["name"], run["gpus"][0]["samples"]) for run in cli("report", folder, "--json").json()["runs"]]

    folder = write_lines(tmp_path / "run", (of_run(*pair) for pair in enumerate(laps(2, seconds=8))))
    whole = readings()
    small_blocks()
    assert readings() == whole
    assert all(0 < samples < 80 for _, samples in whole)


def test_the_largest_groups_of_an_objective_are_those_of_the_whole_recording(cli, tmp_path, small_blocks):
    [request, *_] = Engine(seconds=1).run().requests
    requests = [
        replace(request, id=str(n), end_ns=request.end_ns + n, tenant=f"t{n:03}" if n < 150 else "late")
        for n in range(160)
    ]
    small_blocks()
    found = cli(
        "check", write_lines(tmp_path / "run", [Records(requests)]), "--slo", "e2e p99 < 1ms by tenant", "--json"
    )
    totals = {entry["group"]: entry["total"] for entry in found.json()["objectives"]}
    assert (len(totals), totals["late"], totals["(others)"]) == (101, 10, 51)


def test_a_full_disk_is_named_in_one_line():
    with pytest.raises(LaggardError, match="set TMPDIR"), temporary_database() as database:
        database.execute("PRAGMA max_page_count = 2")
        database.execute("CREATE TABLE rows AS SELECT zeroblob(100000)")
