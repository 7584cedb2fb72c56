"""Checks rows that come from outside the process, and packs them in batches for the spool and the collector."""

import dataclasses
import types
import typing
import zlib
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec

from laggard.errors import LaggardError
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Flow, Records, Request, Step, Text, Trace, Verdict
from laggard.records.verdicts import Charge

BATCH_VERSION = 1
MAX_BATCH_BYTES = 64 << 20  # Before and after decompression.
MAX_LABELS = 64
MAX_REQUEST_NS = 30 * 86_400 * 10**9
_MAX_SKETCH_BIN = 2500

Row = TypeVar("Row")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_CHARS)]
_BOUNDED: dict[Any, Any] = {
    int: Count,
    str: Label,
    Text: Annotated[str, msgspec.Meta(max_length=1 << 18)],
    float: Annotated[float, msgspec.Meta(ge=0, le=1e18)],
}
_encode = msgspec.msgpack.Encoder(enc_hook=lambda number: number.item()).encode  # Verdicts may hold NumPy's numbers.
_decode_charges = msgspec.json.Decoder(list[Charge]).decode


class BadRow(ValueError):
    """A row that would spoil the store or a percentile."""


@dataclasses.dataclass
class Batch:
    sender: str
    number: int
    records: Records
    imported: bool = False  # From a file, so some of its rows may be stored already.
    rejected: list[str] = dataclasses.field(default_factory=list)  # Why, for each row left out when unpacking.


class _Envelope(msgspec.Struct):
    version: int
    sender: Label = ""
    number: Count = 0
    imported: bool = False
    records: dict[str, list[msgspec.Raw]] = {}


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


def unpack(data: bytes) -> Batch:
    """A bad row is left out and named in `rejected`; a bad envelope raises."""
    try:
        inflater = zlib.decompressobj()
        body = inflater.decompress(data, MAX_BATCH_BYTES + 1)
        if len(body) > MAX_BATCH_BYTES:
            raise LaggardError(f"the batch unpacks to over {MAX_BATCH_BYTES >> 20} MiB; send smaller batches")
        if not inflater.eof:
            raise zlib.error("it is cut off")
        envelope = msgspec.msgpack.decode(body, type=_Envelope)
    except (zlib.error, ValueError, RecursionError) as error:
        raise LaggardError(f"not a Laggard batch ({error}); send it with `laggard agent` or `laggard import`") from None
    if envelope.version > BATCH_VERSION:
        raise LaggardError(f"the batch has format {envelope.version}, newer than this collector; upgrade the collector")
    batch = Batch(envelope.sender, envelope.number, Records(), envelope.imported)
    for name, raws in envelope.records.items():
        if name not in TABLES:
            batch.rejected += [f"unknown table {name[:40]!r}"] * len(raws)
            continue
        row_type, rows = TABLES[name].row, getattr(batch.records, name)
        decode = msgspec.msgpack.Decoder(_bounded_twin(row_type)).decode
        for raw in raws:
            try:
                rows.append(consistent(row_type(*msgspec.structs.astuple(decode(raw)))))
            except ValueError as error:
                batch.rejected.append(f"{name}: {error}")
    return batch


def checked(row_type: type[Row], values: dict[str, Any]) -> Row:
    """Builds a row from parsed JSON, ignoring unknown keys."""
    try:
        twin = msgspec.convert(values, _bounded_twin(typing.cast(Any, row_type)))
    except msgspec.ValidationError as error:
        raise BadRow(str(error)) from None
    return consistent(row_type(*msgspec.structs.astuple(twin)))


def bounded(row: Row) -> Row:
    """Holds a row that was made here, of values from outside, to the same limits."""
    try:
        msgspec.convert(row, _bounded_twin(typing.cast(Any, type(row))), from_attributes=True)
    except msgspec.ValidationError as error:
        raise BadRow(str(error)) from None
    return consistent(row)


def consistent(row: Row) -> Row:
    """What types alone cannot say."""
    start, end = getattr(row, "start_ns", None), getattr(row, "end_ns", None)
    if start is not None and end is not None and not 0 <= end - start <= MAX_REQUEST_NS:
        raise BadRow("it ends before it starts" if end < start else "it lasts over 30 days")
    if isinstance(row, Request):
        _same_length("gap_bins and gap_counts", row.gap_bins, row.gap_counts)
        if row.gap_bins and (max(row.gap_bins) > _MAX_SKETCH_BIN or min(row.gap_counts) < 1 or row.max_gap_ns is None):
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
        _same_length("its causes", row.causes, row.cause_ms, row.cause_ttft_ms, row.cause_gap_ms, row.culprits)
        try:
            charges = _decode_charges(row.detail)
        except (ValueError, RecursionError) as error:
            raise BadRow(f"its detail is not a list of causes: {error}") from None
        if [charge["cause"] for charge in charges] != row.causes[: len(charges)]:
            raise BadRow("its detail lists other causes")
    return row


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
    return msgspec.defstruct(row_type.__name__, fields)


def _bounded(hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return _bounded(args[0]) | None
    if origin is list:
        return types.GenericAlias(list, _bounded(args[0]))
    if origin is dict:
        return Annotated[dict[Label, Label], msgspec.Meta(max_length=MAX_LABELS)]
    return _BOUNDED.get(hint, hint)
