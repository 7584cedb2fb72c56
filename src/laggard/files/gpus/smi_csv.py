"""`nvidia-smi --query-gpu=... --format=csv`, and any other table of GPU readings."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial

from laggard.files.file import File, Reader, Row
from laggard.files.gpus.dmon import dmon_table
from laggard.files.gpus.readings import NO_TIME, QUANTITIES, counter_field, reading, reason_bit, throttle_mask
from laggard.files.tables.columns import choose, flagged, known_names, recognised
from laggard.files.tables.csv_table import CsvTable, csv_table
from laggard.files.tables.fields import GPU_NAMES, REQUEST_NAMES, unit_in
from laggard.files.tables.moments import EPOCH_NS, TimeColumns
from laggard.files.tables.numbers import Numbers, ToFloat, ToNs, readable, with_point
from laggard.files.tables.reshaped import reshaped
from laggard.files.tables.statistics import sums_up_requests
from laggard.files.tables.table import FileColumn, FileTable, is_missing, label
from laggard.records.rows import GpuSample
from laggard.runtime.codec import BadRow

_READINGS = (*QUANTITIES, "throttle_mask")
_GPU_IDS = ("uuid", "gpu", "bus_id")
_LATENCIES = ("e2e", "end", "ttft")
_SHOWN = 12  # Columns that the note names.


def recognises(file: File) -> bool:
    if dmon_table(file):
        return True
    table = _table(file)
    if table is None or (table.headed and _has_latency(table)):
        return False
    given, absent = flagged(table, GPU_NAMES)
    if _names_readings(table):
        return True
    readings = {field: column for field, column in given.items() if column and field in _READINGS}
    serves_requests = any(column for field, column in flagged(table, REQUEST_NAMES)[0].items() if field != "time")
    if not serves_requests:
        return bool(readings)
    return bool(readings) and not absent and all(_fits(table, field, column) for field, column in readings.items())


def read(file: File) -> Iterator[Row]:
    found = dmon_table(file) or _table(file)
    assert found is not None
    table, file.tool = reshaped(found), "" if isinstance(found, CsvTable) else "nvidia-smi dmon"
    columns = choose(table, GPU_NAMES, partial(_field_if_filled, table))
    for at, name in enumerate(table.names):
        if counter := counter_field(name):
            columns[counter] = FileColumn(at, name, unit_in(name))
    bits = [(bit, at) for at, name in enumerate(table.names) if (bit := reason_bit(name))]
    numbers = Numbers(table, (column for field, column in columns.items() if field in (*QUANTITIES, "time")))
    readers = [
        (field, column.position, _reader(field, column, numbers.reader(column, _is_whole(field, column))))
        for field, column in columns.items()
        if field in _READINGS
    ]
    file.notes.append(_choice(columns))
    time_of = _time_reader(table, columns, numbers)
    naming = {field: column.position for field, column in columns.items() if field in (*_GPU_IDS, "name", "host")}
    if naming.keys().isdisjoint(_GPU_IDS):
        file.notes.append("No column tells GPUs apart, so it was read as one GPU; query `index` or `uuid` too.")
    for line, cells in table.rows(table.skip):
        try:
            t_ns = _time_ns(time_of, cells[columns["time"].position]) if time_of else file.saved_ns + line
            sample = _named(t_ns, {field: cells[at] for field, at in naming.items()})
            for field, at, read_cell in readers:
                try:
                    setattr(sample, field, read_cell(cells[at]))
                except ValueError:
                    if not is_missing(cells[at]):
                        raise BadRow(f"its {field} is not a reading that a GPU can have") from None
        except BadRow as why:
            table.skip(line, str(why))
            continue
        if sample.throttle_mask is None and bits:
            sample.throttle_mask = throttle_mask([(bit, cells[at]) for bit, at in bits])
        yield sample


def _named(t_ns: int, cells: dict[str, str]) -> GpuSample:
    """Tells a log's GPUs apart by whatever it has: a UUID, an index or a bus id."""
    texts = {field: label(cell) for field, cell in cells.items() if not cell.startswith("[")}
    gpu, host = texts.get("gpu", ""), texts.get("host", "")
    whole, _, decimals = gpu.partition(".")
    index = int(whole) if whole.isdecimal() and len(whole) < 6 and not decimals.strip("0") else None
    own = f"gpu{index}" if index is not None else gpu or texts.get("bus_id") or "gpu0"
    uuid = texts.get("uuid") or label(f"{host}/{own}" if host else own)
    return GpuSample(t_ns, uuid, host, texts.get("name", ""), index)


def _table(file: File) -> CsvTable | None:
    is_known = known_names(file)
    return csv_table(file, lambda name: is_known(name) or _is_throttle(name))


def _is_throttle(name: str) -> bool:
    return bool(reason_bit(name) or counter_field(name))


def _names_readings(table: FileTable) -> bool:
    """A lone `temperature` may be a request's sampling temperature."""
    names = [found[0].name for field, found in recognised(table, GPU_NAMES).items() if field in _READINGS]
    is_of_gpus = any("." in name for name in names) or any("gpu" in name.lower() for name in table.names)
    return len(names) >= (1 if is_of_gpus else 2) or any(map(_is_throttle, table.names))


def _has_latency(table: FileTable) -> bool:
    named = [field for field, column in flagged(table, REQUEST_NAMES, by_number=False)[0].items() if column]
    is_of_runs = sums_up_requests([(name,) for name in table.names])
    return is_of_runs or any(field in _LATENCIES for field in (*named, *recognised(table, REQUEST_NAMES)))


def _fits(table: CsvTable, field: str, column: FileColumn) -> bool:
    cells = [cells[column.position].replace(",", ".") for _, cells in table.first_rows]
    return 2 * len(readable(_reader(field, column, with_point), cells)) > len(cells)


def _field_if_filled(table: FileTable, field: str, column: FileColumn) -> str:
    return "" if all(cell.startswith("[") for _, cell in table.values(column)) else field


def _reader(field: str, column: FileColumn, to_float: ToFloat) -> Callable[[str], float | None]:
    if field == "throttle_mask":
        return _mask
    return lru_cache(maxsize=1024)(partial(reading, field, unit=column.unit, to_float=to_float))


def _is_whole(field: str, column: FileColumn) -> bool:
    return not field.endswith("_w") and column.unit != "gib"


def _mask(cell: str) -> int | None:
    text = cell.strip().lower()
    if text.startswith("["):
        return None
    if not 0 <= (mask := int(text, 16 if text.startswith("0x") else 10)) < 1 << 62:
        raise ValueError("out of range")
    return mask


def _time_reader(table: FileTable, columns: dict[str, FileColumn], numbers: Numbers) -> ToNs | None:
    moments = TimeColumns(table, {"time": columns["time"]}, numbers).moments("time") if "time" in columns else None
    if moments is None or moments.kind != "epoch":
        table.file.notes.append(NO_TIME)
        return None
    return moments.read


def _time_ns(time_of: ToNs, cell: str) -> int:
    with suppress(ValueError, OverflowError):
        if (t_ns := time_of(cell)) in EPOCH_NS:
            return t_ns
    raise BadRow("it has no time of this century")


def _choice(columns: dict[str, FileColumn]) -> str:
    parts = [field if column.name == field else f"{field} from {column}" for field, column in columns.items()]
    return f"Read {', '.join(parts[:_SHOWN])}{f' and {len(parts) - _SHOWN} more' if parts[_SHOWN:] else ''}."


READER = Reader("nvidia-smi CSV", recognises, read)
