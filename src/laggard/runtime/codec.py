"""Checks and cleans rows from outside the process, and packs them in batches for the spool and the collector.

A batch is MessagePack under zlib. Each table in it is its number of rows, and then its `ColumnSet`. In format 1 a table
is a list of rows, each a map.
"""

import dataclasses
import io
import types
import typing
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from laggard.errors import LaggardError
from laggard.records.cleaning import clean_columns, clean_rows
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Flow, Records, Request, Step, Trace, Verdict
from laggard.records.sketch import MAX_BIN
from laggard.records.verdicts import CULPRIT_FIELDS, OPTIONAL_CAUSE_FIELDS, Charge, set_charges
from laggard.runtime.columns import ColumnSet

BATCH_VERSION = 2
MAX_BATCH_BYTES = 64 << 20  # Before and after decompression.
MAX_BATCH_ROWS = 200_000
MAX_TABLES, MAX_COLUMNS = 64, 256
MAX_LIST_ITEMS = 1 << 22
MAX_MAP_ITEMS = 64
MAX_REQUEST_NS = 30 * 86_400 * 10**9
_BYTES_PER_ROW = 500  # What an object takes beyond its packed size.

Row = TypeVar("Row")
Tables = TypeVar("Tables")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_CHARS)]
_BOUNDED: dict[Any, Any] = {
    int: Count,
    str: Label,
    float: Annotated[float, msgspec.Meta(ge=0, le=1e18)],
}
_encode = msgspec.msgpack.Encoder(enc_hook=lambda number: number.item()).encode  # Verdicts may hold NumPy's numbers.
_encode_lines = msgspec.json.Encoder(enc_hook=lambda number: number.item()).encode_lines
_decode_line = msgspec.json.Decoder().decode
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_charges = msgspec.json.Decoder(list[Charge]).decode


class NewerBatch(LaggardError):
    """Its sender should keep it until the collector is upgraded."""


class BadRow(ValueError):
    """A row that would spoil the store or a percentile."""


@dataclasses.dataclass
class _Batch(Generic[Tables]):
    sender: str
    number: int
    records: Tables
    imported: bool = False  # From a file, so some of its rows may be stored already.
    rejected: list[str] = dataclasses.field(default_factory=list)  # Why, for each row left out.
    rejected_requests: int = 0

    def reject(self, table: str, why: str) -> None:
        self.rejected.append(f"{table}: {why[:MAX_LABEL_CHARS]}")
        self.rejected_requests += table == "requests"


@dataclasses.dataclass
class Batch(_Batch[Records]):
    def in_columns(self) -> "ColumnBatch":
        tables = {name: ColumnSet.of(TABLES[name].row, rows) for name, rows in self.records.tables() if rows}
        return ColumnBatch(self.sender, self.number, tables, self.imported, self.rejected, self.rejected_requests)


@dataclasses.dataclass
class ColumnBatch(_Batch[dict[str, ColumnSet]]):
    """As the collector takes it, so that no row needs an object. A table without rows is left out."""

    def in_rows(self) -> Batch:
        records = Records(**{name: columns.rows() for name, columns in self.records.items()})
        return Batch(self.sender, self.number, records, self.imported, self.rejected, self.rejected_requests)


class _Envelope(msgspec.Struct):
    version: int
    sender: Label = ""
    number: Count = 0
    imported: bool = False
    records: Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=MAX_TABLES)] = {}


class _Table(msgspec.Struct, array_like=True):
    rows: Count
    columns: Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=MAX_COLUMNS)]

    def __post_init__(self) -> None:
        if not {1, self.rows}.issuperset(map(_length, self.columns.values())):
            raise ValueError("a table's columns differ in length")

    @property
    def repeated_bytes(self) -> int:
        """What it would take to write each value that stands for all rows again for the others."""
        return (self.rows - 1) * sum(len(column) for column in self.columns.values() if _length(column) < self.rows)


_decode_table = msgspec.msgpack.Decoder(_Table).decode


def pack(batch: Batch) -> bytes:
    tables = {
        name: (len(columns), {field: _packed(values) for field, values in columns.values.items()})
        for name, columns in batch.in_columns().records.items()
    }
    body = {"version": BATCH_VERSION, "sender": batch.sender, "number": batch.number, "imported": batch.imported}
    return zlib.compress(_encode({**body, "records": tables}), 1)


def _packed(value: Any, is_column: bool = True) -> object:
    """A number beyond 64 bits spoils only its own row: no field takes -1, so the collector rejects and counts it."""
    try:
        return msgspec.Raw(_encode(value))
    except OverflowError:
        return [_packed(each, is_column=False) for each in value] if is_column else -1


def unpack(data: bytes) -> Batch:
    return unpack_columns(data).in_rows()


def unpack_columns(data: bytes, admit: Callable[[int], None] = lambda _bytes: None) -> ColumnBatch:
    """A bad row is left out and named in `rejected`; a bad envelope raises.

    Before any value is made, `admit` is told about how much memory they will take, and may raise.
    """
    try:
        inflater = zlib.decompressobj()
        body = inflater.decompress(data, MAX_BATCH_BYTES + 1)
        _check_size(len(body))
        if not inflater.eof:
            raise zlib.error("it is cut off")
        envelope = msgspec.msgpack.decode(body, type=_Envelope)
        if envelope.version > BATCH_VERSION:
            raise NewerBatch(
                f"the batch has format {envelope.version}, newer than this collector; upgrade the collector"
            )
        by_row = envelope.version < 2
        tables = {
            name: _Table(_length(packed), {}) if by_row else _decode_table(packed)
            for name, packed in envelope.records.items()
        }
    except (zlib.error, ValueError, RecursionError) as error:
        raise LaggardError(f"not a Laggard batch ({error}); send it with `laggard agent` or `laggard import`") from None
    if (rows := sum(table.rows for table in tables.values())) > MAX_BATCH_ROWS:
        raise LaggardError(f"the batch has over {MAX_BATCH_ROWS:,} rows; send smaller batches")
    _check_size(size := len(body) + sum(table.repeated_bytes for table in tables.values()))
    admit(size + _BYTES_PER_ROW * rows)
    batch = ColumnBatch(envelope.sender, envelope.number, {}, envelope.imported)
    for name, table in tables.items():
        if name not in TABLES:
            batch.rejected += [f"unknown table {name[:40]!r}"] * table.rows
            continue
        if by_row:
            valid = ColumnSet.of(TABLES[name].row, _valid_rows(batch, name, envelope.records[name]))
        else:
            valid = _valid_columns(batch, name, table)
        if valid:
            clean_columns(valid.row_type, valid.values)  # The first release's agent sends rows that are not cleaned.
            batch.records[name] = valid
    return batch


def _check_size(size: int) -> None:
    if size > MAX_BATCH_BYTES:
        raise LaggardError(f"the batch unpacks to over {MAX_BATCH_BYTES >> 20} MiB; send smaller batches")


def _length(packed: msgspec.Raw) -> int:
    """Of a MessagePack array, from its header."""
    head = memoryview(packed)
    if head[0] & 0xF0 == 0x90:
        return head[0] & 0x0F
    if head[0] in (0xDC, 0xDD):
        return int.from_bytes(head[1 : 3 if head[0] == 0xDC else 5])
    raise ValueError("a table or a column is not a list")


def _valid_columns(batch: ColumnBatch, name: str, table: _Table) -> ColumnSet:
    row_type, faults = TABLES[name].row, dict[int, str]()
    columns = ColumnSet(row_type, table.rows, {})

    def without_faults(columns: ColumnSet) -> ColumnSet:
        for why in faults.values():
            batch.reject(name, why)
        valid = columns.only([row not in faults for row in range(len(columns))]) if faults else columns
        faults.clear()
        return valid

    for field, (decode_one, decode_all, absent) in _column_decoders(row_type).items():
        packed = table.columns.get(field, absent)
        try:
            columns.values[field] = decode_all(packed)
        except (ValueError, RecursionError):
            columns.values[field] = values = _split(packed)
            for place, raw in enumerate(values):
                try:
                    values[place] = decode_one(raw)
                except (ValueError, RecursionError) as error:
                    faults |= dict.fromkeys([place] if len(values) > 1 else range(table.rows), f"{field}: {error}")
    columns = without_faults(columns)
    for rule, fields in _rules(row_type):
        if any(whys := list(map(rule, *map(columns.__getitem__, fields)))):
            faults |= {row: why for row, why in enumerate(whys) if why}
    return without_faults(columns)


@cache
def _column_decoders(row_type: Any) -> dict[str, tuple[Any, Any, msgspec.Raw]]:
    """For each field: what decodes one value and a column, and what stands for a column that is left out."""
    decoders = {}
    for field in dataclasses.fields(row_type):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        absent = msgspec.Raw(_encode([None if default is dataclasses.MISSING else default]))
        decoders[field.name] = (*_decoders(_bounded(field.type)), absent)
    return decoders


def _valid_rows(batch: ColumnBatch, table: str, packed: msgspec.Raw) -> list[Any]:
    row_type = TABLES[table].row
    (decode_one, decode_all), make = _decoders(_bounded_twin(row_type)), _maker(row_type)
    # Nearly every table is sound, and is then read in one call.
    with suppress(ValueError, RecursionError):
        return list(map(consistent, starmap(make, map(msgspec.structs.astuple, decode_all(packed)))))
    rows = []
    for raw in _split(packed):
        try:
            rows.append(consistent(make(*msgspec.structs.astuple(decode_one(raw)))))
        except (ValueError, RecursionError) as error:
            batch.reject(table, str(error))
    return rows


@cache
def _decoders(kind: Any) -> tuple[Callable[[msgspec.Raw], Any], Callable[[msgspec.Raw], Any]]:
    """For one, and for a list of them."""
    return msgspec.msgpack.Decoder(kind).decode, msgspec.msgpack.Decoder(types.GenericAlias(list, kind)).decode


def to_lines(rows: list[Any]) -> bytes:
    """A JSON array of fields for each row, as ClickHouse writes them. For rows that need no check."""
    fields = attrgetter(*(field.name for field in dataclasses.fields(rows[0]))) if rows else tuple
    return _encode_lines(list(map(fields, rows)))


def from_lines(row_type: type[Row], lines: bytes) -> list[Row]:
    return list(starmap(row_type, map(_decode_line, io.BytesIO(lines))))


def checked(row_type: type[Row], values: dict[str, Any]) -> Row:
    """Builds a row from parsed JSON, ignoring unknown keys."""
    try:
        twin = msgspec.convert(values, _bounded_twin(typing.cast(Any, row_type)))
    except msgspec.ValidationError as error:
        raise BadRow(str(error)) from None
    row: Row = _maker(row_type)(*msgspec.structs.astuple(twin))
    clean_rows([consistent(row)])
    return row


def bounded(row: Row) -> Row:
    """Holds a row that was made here, of values from outside, to the same limits. It cleans it in place."""
    try:
        msgspec.convert(row, _bounded_twin(typing.cast(Any, type(row))), from_attributes=True)
    except msgspec.ValidationError as error:
        raise BadRow(str(error)) from None
    clean_rows([consistent(row)])
    return row


def consistent(row: Row) -> Row:
    """What types alone cannot say."""
    for rule, fields in _rules(typing.cast(Any, type(row))):
        if why := rule(*[getattr(row, field) for field in fields]):
            raise BadRow(why)
    return row


_Rule = tuple[Callable[..., str], tuple[str, ...]]  # Given these fields of a row, it says what is wrong, if anything.


def fault_in_times(start_ns: int, end_ns: int) -> str:
    if end_ns < start_ns:
        return "it ends before it starts"
    return "it lasts over 30 days" if end_ns - start_ns > MAX_REQUEST_NS else ""


def _gaps(bins: list[int], counts: list[int], max_gap_ns: int | None) -> str:
    if len(bins) != len(counts):
        return "gap_bins and gap_counts differ in length"
    if bins and (max(bins) > MAX_BIN or min(counts) < 1 or max_gap_ns is None):
        return "its gap sketch is not one that Laggard writes"
    return ""


def _chunks(chunk_ns: list[int], tokens: list[int]) -> str:
    if tokens and len(tokens) != len(chunk_ns):
        return "its chunk times and chunk_tokens differ in length"
    return "" if chunk_ns == sorted(chunk_ns) else "its chunk times run backwards"


def _described(causes: list[str], *described: list[Any]) -> str:
    return "it describes more causes than it has" if max(map(len, described)) > len(causes) else ""


def _parallel(what: str, fields: Iterable[str]) -> _Rule:
    return lambda *lists: f"{what} differ in length" if len(set(map(len, lists))) > 1 else "", tuple(fields)


_RULES: dict[type, list[_Rule]] = {
    Request: [(_gaps, ("gap_bins", "gap_counts", "max_gap_ns"))],
    Trace: [(_chunks, ("chunk_ns", "chunk_tokens"))],
    Step: [_parallel("its joins", ("join_ids", "join_prefill", "join_decode", "join_context"))],
    Flow: [_parallel("its phases", ("phases", "phase_ms", "budget_ms"))],
    Verdict: [
        _parallel("its causes", ("causes", "cause_ms", "cause_ttft_ms", "cause_gap_ms")),
        _parallel("its culprits", CULPRIT_FIELDS),
        (_described, ("causes", *OPTIONAL_CAUSE_FIELDS)),
    ],
}


@cache
def _rules(row_type: Any) -> list[_Rule]:
    lasts = {"start_ns", "end_ns"} <= {field.name for field in dataclasses.fields(row_type)}
    return [*([(fault_in_times, ("start_ns", "end_ns"))] if lasts else []), *_RULES.get(row_type, [])]


def _maker(row_type: Any) -> Callable[..., Any]:
    """What makes a row of its twin's values."""
    return _verdict if row_type is Verdict else row_type


def _verdict(*values: Any) -> Verdict:
    """A batch or a recording of format 1 may have the charges as JSON in `detail`, in place of their columns."""
    verdict, detail = Verdict(*values[:-1]), values[-1]
    if not detail:
        return verdict
    try:
        charges = _decode_charges(detail)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"its detail is not a list of causes: {error}") from None
    if [charge["cause"] for charge in charges] != verdict.causes[: len(charges)]:
        raise BadRow("its detail lists other causes")
    return bounded(set_charges(verdict, charges))


@cache
def _bounded_twin(row_type: Any) -> Any:
    """The row's type with limits on every number and label. `records` cannot say these without importing msgspec."""
    fields: list[Any] = []
    for field in dataclasses.fields(row_type):
        default = msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = msgspec.field(default_factory=field.default_factory)
        fields.append((field.name, _bounded(field.type), default))
    if row_type is Verdict:
        fields.append(("detail", Annotated[str, msgspec.Meta(max_length=1 << 18)], ""))
    return msgspec.defstruct(row_type.__name__, fields, gc=False)


def _bounded(hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return _bounded(args[0]) | None
    if origin is list:
        return Annotated[types.GenericAlias(list, _bounded(args[0])), msgspec.Meta(max_length=MAX_LIST_ITEMS)]
    if origin is dict:
        return Annotated[dict[Label, Label], msgspec.Meta(max_length=MAX_MAP_ITEMS)]
    return _BOUNDED.get(hint, hint)
