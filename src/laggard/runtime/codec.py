"""Checks and cleans rows from outside the process, and packs them in batches for the spool and the collector."""

import dataclasses
import io
import types
import typing
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Annotated, Any, TypeVar

import msgspec

from laggard.errors import LaggardError
from laggard.records.cleaning import clean_rows
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Flow, RankStep, Records, Request, Step, Trace, Verdict
from laggard.records.sketch import MAX_BIN
from laggard.records.verdicts import Charge, culprit_columns, optional_cause_columns, set_charges

BATCH_VERSION = 1
MAX_BATCH_BYTES = 64 << 20  # Before and after decompression.
MAX_BATCH_ROWS = 200_000
MAX_TABLES = 64
MAX_LIST_ITEMS = 1 << 22
MAX_LABELS = 64
MAX_REQUEST_NS = 30 * 86_400 * 10**9
_BYTES_PER_ROW = 500  # What an object takes beyond its packed size.

Row = TypeVar("Row")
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
class Batch:
    sender: str
    number: int
    records: Records
    imported: bool = False  # From a file, so some of its rows may be stored already.
    rejected: list[str] = dataclasses.field(default_factory=list)  # Why, for each row left out.
    rejected_requests: int = 0

    def reject(self, table: str, why: str) -> None:
        self.rejected.append(f"{table}: {why[:MAX_LABEL_CHARS]}")
        self.rejected_requests += table == "requests"


class _Envelope(msgspec.Struct):
    version: int
    sender: Label = ""
    number: Count = 0
    imported: bool = False
    records: Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=MAX_TABLES)] = {}


def pack(batch: Batch) -> bytes:
    tables = {name: rows for name, rows in batch.records.tables() if rows}
    body = {"version": BATCH_VERSION, "sender": batch.sender, "number": batch.number, "imported": batch.imported}
    try:
        packed = _encode({**body, "records": tables})
    except OverflowError:
        tables = {name: [_packed_or_nil(row) for row in rows] for name, rows in tables.items()}
        packed = _encode({**body, "records": tables})
    return zlib.compress(packed, 1)


def _packed_or_nil(row: object) -> msgspec.Raw | None:
    """A number beyond 64 bits spoils only its own row, which the collector then rejects and counts."""
    try:
        return msgspec.Raw(_encode(row))
    except OverflowError:
        return None


def unpack(data: bytes, admit: Callable[[int], None] = lambda _bytes: None) -> Batch:
    """A bad row is left out and named in `rejected`; a bad envelope raises.

    Before any row is made, `admit` is told about how much memory they will take, and may raise.
    """
    try:
        inflater = zlib.decompressobj()
        body = inflater.decompress(data, MAX_BATCH_BYTES + 1)
        if len(body) > MAX_BATCH_BYTES:
            raise LaggardError(f"the batch unpacks to over {MAX_BATCH_BYTES >> 20} MiB; send smaller batches")
        if not inflater.eof:
            raise zlib.error("it is cut off")
        envelope = msgspec.msgpack.decode(body, type=_Envelope)
        if envelope.version > BATCH_VERSION:
            raise NewerBatch(
                f"the batch has format {envelope.version}, newer than this collector; upgrade the collector"
            )
        if (rows := sum(map(_length, envelope.records.values()))) > MAX_BATCH_ROWS:
            raise LaggardError(f"the batch has over {MAX_BATCH_ROWS:,} rows; send smaller batches")
    except (zlib.error, ValueError, RecursionError) as error:
        raise LaggardError(f"not a Laggard batch ({error}); send it with `laggard agent` or `laggard import`") from None
    admit(len(body) + _BYTES_PER_ROW * rows)
    batch = Batch(envelope.sender, envelope.number, Records(), envelope.imported)
    for name, packed in envelope.records.items():
        if name in TABLES:
            setattr(batch.records, name, valid := _valid_rows(batch, name, packed))
            clean_rows(valid)  # The first release's agent sends rows that are not cleaned.
        else:
            batch.rejected += [f"unknown table {name[:40]!r}"] * _length(packed)
    return batch


def _length(packed: msgspec.Raw) -> int:
    """Of a MessagePack array, from its header."""
    head = bytes(memoryview(packed)[:5])
    if head[0] & 0xF0 == 0x90:
        return head[0] & 0x0F
    if head[0] in (0xDC, 0xDD):
        return int.from_bytes(head[1 : 3 if head[0] == 0xDC else 5])
    raise ValueError("a table is not a list of rows")


def _valid_rows(batch: Batch, table: str, packed: msgspec.Raw) -> list[Any]:
    row_type = TABLES[table].row
    (decode_one, decode_all), make = _decoders(row_type), _maker(row_type)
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
def _decoders(row_type: Any) -> tuple[Callable[[msgspec.Raw], Any], Callable[[msgspec.Raw], Any]]:
    twin = _bounded_twin(row_type)
    return msgspec.msgpack.Decoder(twin).decode, msgspec.msgpack.Decoder(types.GenericAlias(list, twin)).decode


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
    start, end = getattr(row, "start_ns", None), getattr(row, "end_ns", None)
    if start is not None and end is not None and not 0 <= end - start <= MAX_REQUEST_NS:
        raise BadRow("it ends before it starts" if end < start else "it lasts over 30 days")
    if type(row) is RankStep:  # Half of all rows.
        return row
    if isinstance(row, Request):
        if len(row.gap_bins) != len(row.gap_counts):
            raise BadRow("gap_bins and gap_counts differ in length")
        if row.gap_bins and (max(row.gap_bins) > MAX_BIN or min(row.gap_counts) < 1 or row.max_gap_ns is None):
            raise BadRow("its gap sketch is not one that Laggard writes")
    elif isinstance(row, Trace):
        _same_length("its chunk times and chunk_tokens", row.chunk_ns, row.chunk_tokens or row.chunk_ns)
        if row.chunk_ns != sorted(row.chunk_ns):
            raise BadRow("its chunk times run backwards")
    elif isinstance(row, Step):
        _same_length("its joins", row.join_ids, row.join_prefill, row.join_decode, row.join_context)
    elif isinstance(row, Flow):
        _same_length("its phases", row.phases, row.phase_ms, row.budget_ms)
    elif isinstance(row, Verdict):
        _same_length("its causes", row.causes, row.cause_ms, row.cause_ttft_ms, row.cause_gap_ms)
        _same_length("its culprits", *culprit_columns(row))
        if max(map(len, optional_cause_columns(row))) > len(row.causes):
            raise BadRow("it describes more causes than it has")
    return row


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


def _same_length(what: str, *lists: list[Any]) -> None:
    if len({len(values) for values in lists}) > 1:
        raise BadRow(f"{what} differ in length")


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
        return Annotated[dict[Label, Label], msgspec.Meta(max_length=MAX_LABELS)]
    return _BOUNDED.get(hint, hint)
