"""Makes a text safe to show. Every command loads this as it starts, so it imports nothing."""


def plain(text: str) -> str:
    """Labels come from traffic, and a control character in one could drive a terminal or turn a page's text around."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
