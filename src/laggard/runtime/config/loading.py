"""Reads and checks settings: from flags, the environment and a TOML file, in that order of precedence."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from laggard.errors import LaggardError, suggestion
from laggard.records.labels import parse_labels
from laggard.records.metrics import HISTOGRAMS
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.records.wire import SECRET_HEADERS
from laggard.runtime.config.flow_rules import parse_flow_rules
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.receivers import parse_receiver, parse_secret
from laggard.runtime.config.retention import parse_retention
from laggard.runtime.config.settings import FIELDS, Settings, flag_of, variable

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
_SWITCH = {"1": True, "true": True, "0": False, "false": False}
_LISTS = {  # The most entries, and an example.
    "scrape": (8, "http://host:8000/metrics"),
    "slo": (50, "ttft p99 < 500ms for 5m"),
    "histograms": (len(HISTOGRAMS), "replica"),
    "webhook": (16, "https://example.com/hook"),
}
# A wrong value of one of these can be left out. For the others a default could do harm, since they say where records
# go, how long they stay or who may read them.
_DISPENSABLE = (
    *("labels", "replica", "tenant_header", "route_header", "upstream", "drain_s", "sample_collectives"),
    *("scrape", "scrape_hz", "gpu_hz", "host_hz", "trace_sample", "trace_kb_per_s", "flow", "judges", "histograms"),
    *("slo", "webhook", "webhook_secret", "dashboard", "dashboard_port", "dashboard_url"),
)


class _Given(NamedTuple):
    name: str
    value: Any
    where: str
    where_is: Callable[[str], str] | None = None  # For one entry of a list.


def load_settings(
    flags: Mapping[str, Any], config: str | None = None, passed_over: Callable[[str], None] | None = None
) -> Settings:
    """`flags` holds None for what was not given.

    With `passed_over`, a wrong value that recording can do without is left out, and `passed_over` is given the reason.
    """
    values: dict[str, Any] = {}
    from_flags = [_Given(name, flags[name], flag_of(name)) for name in FIELDS if flags.get(name) is not None]
    for given in [*(_from_file(Path(config)) if config else []), *_from_environment(), *from_flags]:
        if given.name == "labels" and "labels" in values:  # They add up: only one of the same name is outranked.
            added = given.value if isinstance(given.value, list) else [given.value]
            given = given._replace(value=[values["labels"], *added])
        if passed_over and given.name in _DISPENSABLE:
            given = _sound_part(given, passed_over)
        if given.value is not None:
            values[given.name] = _checked(given)
    return Settings(**values)


def _from_environment() -> Iterator[_Given]:
    for name in FIELDS:
        text = os.environ.get(variable(name), "")
        # Kubernetes sets LAGGARD_PORT=tcp://… for a service of that name.
        if text and not text.startswith("tcp://"):
            yield _Given(name, _parsed(name, text), variable(name))


def _sound_part(given: _Given, passed_over: Callable[[str], None]) -> _Given:
    """Its value is None if it is wrong. Of a list, only the wrong entries go."""

    def is_sound(value: Any) -> bool:
        try:
            _checked(given._replace(value=value))
        except LaggardError as error:
            passed_over(str(error))
            return False
        return True

    if isinstance(given.value, list) and given.name in (*_LISTS, "labels"):
        given = given._replace(value=[each for each in given.value if is_sound([each])])
    return given if is_sound(given.value) else given._replace(value=None)


def _parsed(name: str, text: str) -> Any:
    """What cannot be parsed stays text, which `_checked` refuses with the fix."""
    if FIELDS[name].type is str or name == "labels":
        return text
    try:
        return _SWITCH[text.lower()] if FIELDS[name].type is bool else json.loads(text)
    except (KeyError, ValueError, RecursionError):
        return text


def _from_file(path: Path) -> Iterator[_Given]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise LaggardError(f"{path}: over 1 MiB, so not a config file; check the path after --config")
        text = raw.decode(json.detect_encoding(raw))
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text).rstrip("\x1a"))
    except OSError as error:
        raise LaggardError(f"{path}: cannot be read ({error.strerror}); check the path after --config") from None
    except (ValueError, RecursionError) as error:
        raise LaggardError(f"{path}: not valid TOML ({error}); write settings like port = 4318") from None
    if str(table.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise LaggardError(f"{path}: its `version` is not {CONFIG_VERSION}; upgrade Laggard, or remove that line")
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in FIELDS:
            raise LaggardError(f"{path}: unknown setting {key!r}; {suggestion(name.lower(), FIELDS)}")
        yield _Given(name, value, f"{path}: {key}", partial(_place, path, text, key))


def _place(path: Path, text: str, key: str, value: str) -> str:
    """The line that holds the value, or else its key, since a value may be written with escapes."""
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not line.lstrip().startswith("#")]
    holding = (n for wanted in (f'"{value}"', f"'{value}'", key) for n, line in lines if wanted in line)
    return f"{path}, line {next(holding, 1)}: {key}"


def _checked(given: _Given) -> Any:
    name, value, where, where_is = given
    kind, limits = FIELDS[name].type, FIELDS[name].metadata["limits"]
    if name == "labels":
        try:
            return parse_labels(value)
        except ValueError as error:
            raise LaggardError(f"{where} {error}") from None
    if name in _LISTS:
        entries, (most, example) = [value] if isinstance(value, str) else value, _LISTS[name]
        if not isinstance(entries, list) or len(entries) > most or not all(isinstance(each, str) for each in entries):
            raise LaggardError(f'{where} is not a list of up to {most} texts; write {name} = ["{example}"]')
        for each in entries:
            _SYNTAX[name](each, where_is(each) if where_is else where)
        return entries
    if limits and (type(value) not in (int, kind) or not limits[0] <= value <= limits[1]):
        raise LaggardError(f"{where} is {value!r}; give a number from {limits[0]:g} to {limits[1]:g}")
    if kind in (bool, str) and type(value) is not kind:
        raise LaggardError(f"{where} has the wrong type; give {'true or false' if kind is bool else 'text in quotes'}")
    if kind is str and "\0" in value:
        raise LaggardError(f"{where} holds a NUL character, which no path or name can; remove it")
    if name in _SYNTAX and value != FIELDS[name].default:
        _SYNTAX[name](value, where)
    return value


def _check_header(name: str, where: str) -> None:
    if name.lower() in SECRET_HEADERS:
        raise LaggardError(f"{where} is {name}, which carries keys, and keys are never stored; name another header")


def _check_replica(name: str, where: str) -> None:
    if len(name) > MAX_LABEL_CHARS or not name.isprintable():
        raise LaggardError(f"{where} is not a name; give up to {MAX_LABEL_CHARS} printable characters")


def _check_histogram(name: str, where: str) -> None:
    if name not in HISTOGRAMS:
        raise LaggardError(f"{where} names no histogram; give one of {', '.join(HISTOGRAMS)}")


def check_url(url: str, where: str) -> None:
    """The URL is not repeated, since it may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or any(char.isspace() for char in url):
        raise LaggardError(f"{where} is not an HTTP URL; write it as http://host:port")


# What raises on a wrong value, or on a wrong entry of a list.
_SYNTAX: dict[str, Callable[[Any, str], object]] = {
    **dict.fromkeys(("clickhouse", "collector", "upstream", "dashboard_url", "scrape"), check_url),
    **dict.fromkeys(("tenant_header", "route_header"), _check_header),
    "replica": _check_replica,
    "histograms": _check_histogram,
    "retention": parse_retention,
    "flow": parse_flow_rules,
    "slo": parse_objective,
    "webhook": parse_receiver,
    "webhook_secret": parse_secret,
}
