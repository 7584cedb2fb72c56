"""Arrow splits and parses the ordinary lines of a large log. It must give what reading a cell at a time gives."""

import csv
import io
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from laggard.files import file, load
from laggard.files.inputs import open_inputs
from laggard.files.tables import arrow

BERLIN = ZoneInfo("Europe/Berlin")
STAMPS = {
    "epoch seconds": lambda s: f"{s:.6f}",
    "epoch nanoseconds": lambda s: str(int(s * 1e6) * 1000 + 7),
    "UTC": lambda s: datetime.fromtimestamp(s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    "an offset": lambda s: datetime.fromtimestamp(s, BERLIN).isoformat(),
    "local": lambda s: datetime.fromtimestamp(s, BERLIN).strftime("%Y-%m-%d %H:%M:%S.%f"),
}
CLOCKS_GO_BACK_S = 1_792_890_000
ODD_CELLS = (
    "",
    "-",
    "nan",
    "inf",
    "-5",
    "1e30",
    "1e2",
    "350 ms",
    "1,234",
    " 12",
    "9" * 20,
    "2026-03-01",
    'a "b"',
    "a\nb",
)


def messy_log(rng, stamp, separator):
    """Half of its rows are of the hours in which the clocks go back."""
    header, text = ["id", "start", "end", "ttft_ms", "output_tokens", "status", "tenant"], io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerow(header)
    for n in range(300):
        start_s = CLOCKS_GO_BACK_S + (n - 225) * 60 - 10**6 * (n < 150) + rng.random()
        numbers = [stamp(start_s), stamp(start_s + 70), f"{rng.uniform(1, 900):.2f}", str(rng.randrange(999))]
        numbers = [each.replace(".", ",") if separator == ";" and ":" not in each else each for each in numbers]
        row = [f"r{n}", *numbers, rng.choice(["200", "200", "503"]), rng.choice(["é", "ann@example.com"])]
        row = [rng.choice(ODD_CELLS) if rng.random() < 0.02 else cell for cell in row]
        odd_rows = header, [], [""] * 7, ["Total", *row[1:]], ["P99", *row[1:]], row[1:], [*row, "x"]
        writer.writerow(rng.choice(odd_rows) if rng.random() < 0.04 else row)
        text.write(f'"a"b{separator * 6}\n' if rng.random() < 0.005 else "")
    return text.getvalue()


def read(path):
    with open_inputs({str(path): file.Options(zone=BERLIN)}, lambda _: None) as inputs:
        [block] = load.blocks(inputs, lambda _: None)
        [described] = load.describe_files(inputs)["files"]
        return block.rows.records, sorted(described["notes"]), sorted(map(str, described["skipped"]["reasons"]))


@pytest.mark.parametrize(("stamp", "separator"), [*zip(STAMPS, ";,\t|,", strict=True)])
def test_bulk_reading_gives_the_same_requests_notes_and_skipped_lines(tmp_path, monkeypatch, stamp, separator):
    (path := tmp_path / "log.csv").write_text(messy_log(random.Random(stamp + separator), STAMPS[stamp], separator))
    singly, read_in_bulk, in_bulk = read(path), [], arrow.ArrowCells.in_bulk
    monkeypatch.setattr(
        arrow.ArrowCells, "in_bulk", lambda *given: read_in_bulk.append(found := in_bulk(*given)) or found
    )
    monkeypatch.setattr(file, "PIECE_CHARS", 500)
    assert read(path) == singly
    assert sum(sum(each >= 10**18) for each in read_in_bulk) > 100  # Starts and ends.


def test_a_cut_off_last_value_is_told_by_rows_that_were_read_in_bulk(tmp_path, monkeypatch):
    (path := tmp_path / "log.csv").write_text("id,latency_ms\n" + "r1,1234.56\n" * 19 + "r2,12")
    monkeypatch.setattr(file, "PIECE_CHARS", 105)
    records, _, [skipped] = read(path)
    assert len(records.requests) == 19
    assert "ends within its last value" in skipped
    assert "line 21" in skipped
