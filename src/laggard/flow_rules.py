"""The `[flow]` table of the config file."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FlowRules:
    @property
    def attributes(self) -> frozenset[str]:
        """The span attributes that these rules read, which must therefore be kept."""
        return frozenset()


def parse_flow_rules(table: Any, where: str = "flow") -> FlowRules:
    return FlowRules()
