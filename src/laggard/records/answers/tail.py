"""Why the slowest requests were slow."""

from typing import TypedDict


class NamedCulprit(TypedDict):
    """To blame for part of a cause. `share` is of the slowest requests' time, as the cause's own share is."""

    name: str
    kind: str
    tenant: str | None
    share: float
