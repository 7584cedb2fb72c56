"""What an answer on files says of them."""

from typing import TypedDict


class SkipReason(TypedDict):
    reason: str
    count: int
    first: str


class Skipped(TypedDict):
    count: int
    reasons: list[SkipReason]


class FileRead(TypedDict):
    name: str
    kind: str
    rows: int
    skipped: Skipped
    notes: list[str]


class FilesRead(TypedDict, total=False):
    """Only an answer on files has these."""

    files: list[FileRead]
    skipped: int
    notes: list[str]
