"""Lots for sampling. Files draw the same ones as the store's SQL does, so that both pick the same rows."""

_MASK = 2**64 - 1


def int_hash64(number: int) -> int:
    """ClickHouse's `intHash64`."""
    number ^= 0x4CF2D2BAAE6DA887
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        number = (number ^ number >> 33) * factor & _MASK
    return number ^ number >> 33
