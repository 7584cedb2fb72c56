"""The `[flow]` table of the config file: which spans belong to which phase, and what each phase may take."""

import fnmatch
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from laggard.errors import LaggardError, suggestion
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.runtime.units import parse_duration_ns

FLOW_PHASES = ("input", "context", "route", "generation", "stream", "fallback", "finalisation")
UNATTRIBUTED = "unattributed"
REPORTED_PHASES = (*FLOW_PHASES, UNATTRIBUTED)
TOTAL = "total"
PHASE_ATTRIBUTE = "laggard.phase"
MAX_ENTRIES = 200
MAX_RULES_BYTES = 64 << 10  # They reach child processes in one environment variable.
_EXAMPLES = {
    "spans": 'spans = { "search *" = "context" }',
    "budgets": 'budgets = { total = "2s", context = "200ms" }',
    "routes": 'routes."/ask" = { total = "5s" }',
}


@dataclass(frozen=True)
class FlowRules:
    spans: dict[str, str] = field(default_factory=dict)  # From a glob to a phase; the first that matches wins.
    budgets_ms: dict[str, float] = field(default_factory=dict)  # By phase, and `total`.
    routes: dict[str, dict[str, float]] = field(default_factory=dict)

    def phase_of(self, span_name: str) -> str | None:
        match = self._globs.match(span_name)
        return list(self.spans.values())[match.lastindex - 1] if match and match.lastindex else None

    def budgets_of(self, route: str) -> dict[str, float]:
        return self.budgets_ms | self.routes.get(route, {})

    @cached_property
    def _globs(self) -> re.Pattern[str]:
        return re.compile("|".join(f"({fnmatch.translate(glob)})" for glob in self.spans))


def respelled(name: str) -> str:
    return name.strip().lower().replace("finalization", "finalisation")


def parse_flow_rules(table: Any, where: str = "flow") -> FlowRules:
    given = _table(table, where, "budgets")
    parts = {_one_of(key, list(_EXAMPLES), where, "key"): value for key, value in given.items()}
    spans = _table(parts.get("spans", {}), f"{where}.spans", "spans")
    routes = _table(parts.get("routes", {}), f"{where}.routes", "routes")
    rules = FlowRules(
        {glob: _phase(phase, f"{where}.spans.{glob!r}") for glob, phase in spans.items()},
        _budgets(parts.get("budgets", {}), f"{where}.budgets", "budgets"),
        {route: _budgets(budgets, f"{where}.routes.{route!r}", "routes") for route, budgets in routes.items()},
    )
    if len(json.dumps(given)) > MAX_RULES_BYTES:
        raise LaggardError(f"{where} is over {MAX_RULES_BYTES >> 10} KiB; use fewer or shorter names")
    return rules


def _table(value: Any, where: str, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise LaggardError(f"{where} is not a table; under [flow], write {_EXAMPLES[example]}")
    if len(value) > MAX_ENTRIES:
        raise LaggardError(f"{where} has {len(value):,} entries; give at most {MAX_ENTRIES}")
    if not all(0 < len(key) <= MAX_LABEL_CHARS for key in value):
        raise LaggardError(f"{where} has an empty or overlong name; give 1 to {MAX_LABEL_CHARS} characters")
    return value


def _one_of(name: str, known: Sequence[str], where: str, what: str) -> str:
    if respelled(name) in known:
        return respelled(name)
    raise LaggardError(f"{where}: unknown {what} {name[:40]!r}; {suggestion(respelled(name[:40]), known)}")


def _phase(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise LaggardError(f"{where} is not a phase; put the span's name in quotes, as in {_EXAMPLES['spans']}")
    return _one_of(value, FLOW_PHASES, where, "phase")


def _budgets(table: Any, where: str, example: str) -> dict[str, float]:
    return {
        _one_of(name, (*FLOW_PHASES, TOTAL), where, "phase"): _duration_ms(value, f"{where}.{name.strip()}")
        for name, value in _table(table, where, example).items()
    }


def _duration_ms(value: Any, where: str) -> float:
    try:
        return parse_duration_ns(value if isinstance(value, str) else "") / 1e6
    except LaggardError:
        raise LaggardError(
            f'{where} is not a length of time above 0; write it in quotes, like "200ms" or "2s"'
        ) from None
