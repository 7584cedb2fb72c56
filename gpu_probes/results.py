"""The outcome of one check."""

from collections.abc import Callable
from typing import NamedTuple

Verdict = tuple[bool | None, str]  # Passed, failed or (None) skipped, and the evidence.


class Result(NamedTuple):
    name: str
    passed: bool | None
    detail: str

    def __str__(self) -> str:
        word = {True: "PASS", False: "FAIL", None: "SKIP"}[self.passed]
        return f"{word}  {self.name}: {self.detail}"


def guarded(name: str, check: Callable[..., Verdict], *args: object) -> Result:
    """A check that raises has failed, and the others still run."""
    try:
        return Result(name, *check(*args))
    except Exception as error:
        return Result(name, False, f"{type(error).__name__}: {error}".splitlines()[0])
