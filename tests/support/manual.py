"""The READMEs and the manual, taken apart."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted({*DOCS.rglob("*.md"), *ROOT.glob("[a-z]*/README.md")})]
_FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


class Block(NamedTuple):
    place: str
    language: str
    text: str


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    output: str | None  # The file after `>`.
    piped: bool


def blocks(language=None, pages=PAGES):
    found = []
    for page in pages:
        for match in _FENCED.finditer(text := page.read_text()):
            line = text.count("\n", 0, match.start()) + 1
            found.append(Block(f"{page.relative_to(ROOT)}:{line}", match[1], match[2]))
    return [block for block in found if language in (None, block.language)]


def prose(page):
    return _FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        tokens = shlex.shlex(line, posix=True, punctuation_chars=";|&")
        tokens.whitespace_split = True
        words, piped = [], False
        for token in [*tokens, ";"]:
            if token not in (";", "|", "&&"):
                words.append(token)
                continue
            if words and words[0] not in ("for", "done"):
                yield _command(words[words[0] == "do" :], piped)
            words, piped = [], token == "|"


def _command(words, piped):
    assigned = list(takewhile(re.compile(r"[A-Z_]+=").match, words))
    words, output = words[len(assigned) :], None
    if words[-2:-1] == [">"]:
        words, output = words[:-2], words[-1]
    program = words[0].removeprefix(".venv/bin/")
    return Command([program, *words[1:]], dict(each.split("=", 1) for each in assigned), output, piped)
