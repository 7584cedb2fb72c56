"""Edits that keep an input nearly valid, and so reach further into a parser than flipped bytes do."""

import re

NUMBERS = [
    *(str(each).encode() for each in (0, 1, -1, 2, 255, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64, 10**400)),
    *b"0.5 -0.0 1e-320 1e18 1e308 -1e308 1e999 NaN Infinity -Infinity 1790000000 1790000000000000000".split(),
    b"9" * 5000,  # Python refuses to read over 4,300 digits.
]
VALUES = [
    *NUMBERS,
    *rb'null true "" [] {} [null] [[]] {"":null} "\ud800" "\u0000" "1" "\n"'.split(),
    b'"%b"' % (b"a" * 300),
]
WORDS = [*VALUES, *(each.encode() for each in ("", "²", "٣", "İ", "\r", "\n", "\0", "\ufeff")), b"\xff", b"[" * 2000]
_NUMBER, _WORD = re.compile(rb"\d+(?:\.\d+)?"), re.compile(rb"\w+|\W")
_VALUE = re.compile(rb'"[^"\n]*"(?!\s*:)|\[[^][]*]|{[^{}]*}|\b(?:[\d.]+|null|true|false)\b')
_MEMBER = re.compile(rb'"\w+": ?[^][{},]*,|[^\n]*\n')


def edited(data, rng):
    for _ in range(rng.choice((1, 1, 2, 3))):
        pattern, others = rng.choice(((_NUMBER, NUMBERS), (_VALUE, VALUES), (_WORD, WORDS), (_MEMBER, [b""])))
        if found := list(pattern.finditer(data)):
            place = rng.choice(found)
            new = rng.choice(others) if rng.random() < 0.7 else rng.choice(found)[0]
            data = data[: place.start()] + new + data[place.end() :]
    return data
