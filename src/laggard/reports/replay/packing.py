"""A sample as JSON. A command replays it itself, so that the search takes no time from the collector."""

from typing import Any

import msgspec
import numpy as np

from laggard.diagnosis.replay.sample import Sample
from laggard.errors import LaggardError


def pack(sample: Sample) -> Any:
    """An array becomes its type and its bytes."""
    return msgspec.to_builtins(sample, enc_hook=lambda array: (array.dtype.str, array.tobytes()))


def unpack(packed: Any) -> Sample:
    def array(_: type, value: Any) -> Any:
        dtype, data = msgspec.convert(value, tuple[str, bytes])
        return np.frombuffer(data, dtype)

    try:
        return msgspec.convert(packed, Sample, dec_hook=array)
    except msgspec.ValidationError:
        raise LaggardError(
            "the collector's answer cannot be replayed; use the same version of Laggard for both"
        ) from None
