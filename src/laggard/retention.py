"""How many days each table keeps its rows."""

from laggard.errors import LaggardError


def parse_retention(value: object, where: str) -> dict[str, int]:
    if not isinstance(value, dict) or not all(type(days) is int and days > 0 for days in value.values()):
        raise LaggardError(f"{where} is not a table of days; write retention.requests = 30")
    return value
