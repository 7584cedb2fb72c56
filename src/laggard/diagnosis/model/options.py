"""What a request can ask for that makes its steps dearer."""

from enum import IntEnum, auto

from laggard.records.rows import Request

WHOLE_VOCABULARY = 1000  # Counts as this many logprobs.


class Option(IntEnum):
    """Each is a path of its own through the engine."""

    RANDOM = 0  # And nothing dearer, or the two prices could not be told apart.
    ADAPTER = auto()
    TRUNCATION = auto()
    PENALTIES = auto()
    LOGPROBS = auto()
    FILTER = auto()
    SEED = auto()
    PROMPT_LOGPROBS = auto()


_BY_NAME = {
    **dict.fromkeys(("top_k", "top_p", "min_p"), Option.TRUNCATION),
    **dict.fromkeys(("token_filter", "structured"), Option.FILTER),
    "penalties": Option.PENALTIES,
    "logprobs": Option.LOGPROBS,
    "seed": Option.SEED,
    "prompt_logprobs": Option.PROMPT_LOGPROBS,
}


def asked_by(request: Request, prefill_tokens: int) -> list[int]:
    """How much of each option one of its sequences needs in a step."""
    amounts = [0] * len(Option)
    for name in _BY_NAME.keys() & request.sampling:
        amounts[_BY_NAME[name]] = 1
    amounts[Option.LOGPROBS] *= WHOLE_VOCABULARY if request.logprobs is None else max(1, request.logprobs)
    amounts[Option.PROMPT_LOGPROBS] *= prefill_tokens
    amounts[Option.RANDOM] = int("random" in request.sampling and not any(amounts))
    amounts[Option.ADAPTER] = int(bool(request.adapter))
    return amounts
