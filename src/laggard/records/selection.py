"""Which requests a question is about."""

from collections.abc import Mapping
from dataclasses import dataclass

from laggard.errors import LaggardError
from laggard.records.cleaning import clean_field
from laggard.records.rows import MAX_LABEL_CHARS, Request, Verdict
from laggard.records.shapes import SHAPES_BY_NAME, Shape, shape_name, shape_of

NAMES = ("model", "replica", "route", "tenant")
LABEL_PREFIX = "label."
KEYS = (*NAMES, "shape", f"{LABEL_PREFIX}NAME")
MAX_LABEL_FILTERS = 16  # Each may cost the store a scan.


@dataclass(frozen=True)
class Selection:
    """What is empty selects all."""

    model: str = ""
    replica: str = ""
    route: str = ""
    tenant: str = ""
    shape: Shape | None = None
    labels: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_pairs(cls, pairs: Mapping[str, str]) -> "Selection":
        """As in a URL's query: the NAMES, `shape` and `label.NAME`. Other keys are passed over."""
        given = {key: value for key, value in pairs.items() if value and is_selector(key)}
        if any(max(len(key), len(value)) > MAX_LABEL_CHARS for key, value in given.items()):
            raise LaggardError(f"a filter is over {MAX_LABEL_CHARS} characters, so it names nothing; shorten it")
        if (shape := given.get("shape")) and shape not in SHAPES_BY_NAME:
            raise LaggardError(f"{shape[:40]!r} is not a shape; give the lower edges of its buckets, like 512x128")
        labels = sorted((key.removeprefix(LABEL_PREFIX), value) for key, value in given.items() if "." in key)
        if len(labels) > MAX_LABEL_FILTERS:
            raise LaggardError(f"there are over {MAX_LABEL_FILTERS} filters on labels; give fewer")
        model, replica, route, tenant = (given.get(name, "") for name in NAMES)
        return cls(model, replica, route, tenant, SHAPES_BY_NAME[shape] if shape else None, tuple(labels))

    def pairs(self) -> dict[str, str]:
        pairs = {name: value for name in NAMES if (value := getattr(self, name))}
        pairs |= {"shape": shape_name(self.shape)} if self.shape else {}
        return pairs | {LABEL_PREFIX + name: value for name, value in self.labels}

    def holds(self, request: Request) -> bool:
        has_labels = all(request.labels.get(name) in stored_as("labels", value) for name, value in self.labels)
        return has_labels and self.holds_but_for_labels(request)

    def holds_but_for_labels(self, row: Request | Verdict) -> bool:
        named = all(getattr(row, name) in stored_as(name, value) for name in NAMES if (value := getattr(self, name)))
        return named and self.shape in (None, shape_of(row))


def stored_as(field: str, value: str) -> list[str]:
    """What a filter finds: the cleaned name, such as an address's pseudonym, and the name itself in older rows."""
    cleaned = clean_field(field, value)
    return [value] if cleaned == value else [cleaned, value]


def is_selector(key: str) -> bool:
    return key in (*NAMES, "shape") or key.startswith(LABEL_PREFIX)
