"""What OTLP's two transports share."""

from collections.abc import Callable

from laggard.sources.otlp.from_json import decode_json
from laggard.sources.otlp.from_protobuf import decode_protobuf
from laggard.sources.spans import Span

MAX_EXPORT_BYTES = 64 << 20  # Before and after decompression.
MAX_SPANS = 50_000
MAX_IN_FLIGHT = 16
BODY_TIMEOUT_S = 30
PROTOBUF, JSON = "application/x-protobuf", "application/json"
DECODERS = {PROTOBUF: decode_protobuf, JSON: decode_json}
ENCODINGS = ("identity", "gzip", "deflate")
BUSY = "the collector is busy; try again"
TOO_LARGE = f"the export is over {MAX_EXPORT_BYTES >> 20} MiB unpacked; send smaller batches"

Take = Callable[[list[Span], int], None]  # Given the valid spans and the count of the others.
