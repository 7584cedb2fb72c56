"""How different sources name one call, and the hashes that Python and the store's SQL must agree on."""

import re
import zlib

from laggard.records.rows import Request

ID_PREFIX = re.compile(r"^(chatcmpl|cmpl|embd)-")  # vLLM puts it before the client's X-Request-Id.
MADE_UP_ID = re.compile(r"(proxy|http)-[0-9a-f]{16}|[0-9a-f]{8}-[0-9]+")


def shared_id(request: Request) -> str:
    return ID_PREFIX.sub("", request.id)


def has_real_id(request: Request) -> bool:
    """Whether another source can know it by that id."""
    return not MADE_UP_ID.fullmatch(request.id) and request.id not in request.span_ids


def checksum(name: str) -> int:
    """As ClickHouse's CRC32. The store finds a call's rows by these, which are shorter than ids."""
    return zlib.crc32(name.encode())


_MASK = 2**64 - 1


def int_hash64(number: int) -> int:
    """As ClickHouse's `intHash64`, so that files and the store pick the same rows for a sample."""
    number ^= 0x4CF2D2BAAE6DA887
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        number = (number ^ number >> 33) * factor & _MASK
    return number ^ number >> 33
