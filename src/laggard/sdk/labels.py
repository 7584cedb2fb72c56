"""Makes a caller's text safe to queue."""

from collections.abc import Collection

from laggard.records.rows import MAX_LABEL_CHARS


def label(text: object) -> str:
    """Bounded, and free of lone surrogates, which JSON bodies can carry and UTF-8 cannot."""
    if type(text) is not str:
        text = "" if text is None else str(text)
    if len(text) > MAX_LABEL_CHARS:
        # The end stays, since engines make ids unique there.
        text = f"{text[: MAX_LABEL_CHARS - 33]}…{text[-32:]}"
    return text if text.isascii() else text.encode(errors="replace").decode()


def labels(texts: Collection[str]) -> Collection[str]:
    """Nearly all are short and plain, which one look at them together shows."""
    try:
        together = "".join(texts)
        if together.isascii() and (len(together) <= MAX_LABEL_CHARS or max(map(len, texts)) <= MAX_LABEL_CHARS):
            return texts
    except TypeError:
        pass
    return [label(text) for text in texts]
