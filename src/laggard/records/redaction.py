"""Takes out of a label what may be a key or a prompt."""

import re

_LOGIN_OR_QUERY = re.compile(r"^[^/?\s]*:[^/?\s]*@|(?<=://)[^/?\s]*@|\?.*", re.DOTALL)


def without_keys(url: str) -> str:
    """A route, an address or a name with a URL in it, less its user, its password and its query."""
    return _LOGIN_OR_QUERY.sub("", url) if "@" in url or "?" in url else url


def error_name(text: str) -> str:
    """Some libraries put the message where its type belongs, and a message may quote the prompt."""
    name = text.partition(": ")[0]
    return name if len(name.split()) <= 2 else "error"
