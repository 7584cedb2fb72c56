"""A change as users write it, and as they read it."""

import re
from collections.abc import Mapping, Sequence

from laggard.diagnosis.replay.fleet import Change
from laggard.diagnosis.replay.schedulers.base import Flag, Scheduler, is_on
from laggard.errors import LaggardError
from laggard.records.answers.replays import Flags
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.runtime.units import several

MAX_REPLICAS = 256
MAX_FACTOR = 100  # Of the load or the cache, up or down.
MAX_VALUE = 10**9
_DECIMAL = r"[0-9]{1,10}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"


def parse_flags(texts: Sequence[str], scheduler: Scheduler, option: str = "--set") -> dict[str, str]:
    """Each is FLAG=VALUE. For what a recording ran with, `option` is `--recorded-with`."""
    flags: dict[str, str] = {}
    for text in texts:
        name, has_value, value = text.partition("=")
        name = "--" + name.strip().lstrip("-").replace("_", "-")
        flag = scheduler.flags.get(name)
        if not flag or (read := _value(value.strip().lower() if has_value else "true", flag)) is None:
            known = ", ".join(f"{each[2:]}={_form(own)}" for each, own in scheduler.flags.items())
            raise LaggardError(f"{option} {text[:60]!r} cannot be replayed; for {scheduler.engine.title} give {known}")
        if flags.setdefault(name, read) != read:
            raise LaggardError(f"{option} gives {name[2:]} twice; all of them are one change, so give it once")
    return flags


def _value(text: str, flag: Flag) -> str | None:
    if flag.kind is bool:
        return {"true": "true", "1": "true", "false": "false", "0": "false"}.get(text)
    if re.fullmatch(_DECIMAL if flag.kind is float else "[0-9]{1,10}", text) and flag.least <= float(text) <= MAX_VALUE:
        return f"{float(text):f}" if flag.kind is float else str(int(text))
    return None


def _form(flag: Flag) -> str:
    return "true|false" if flag.kind is bool else f"{'X' if flag.kind is float else 'N'} (from {flag.least:g})"


def parse_change(
    load: str | None = None,
    replicas: str | None = None,
    cache: str | None = None,
    long_prompts: str | None = None,
    prefill_replicas: str | None = None,
    tenant_rate: str | None = None,
) -> Change:
    """All but the flags, which depend on the engine."""
    return Change(
        load=1.0 if load is None else _factor(load, "--load"),
        replicas=None if replicas is None else _replicas(replicas, "--replicas"),
        cache=1.0 if cache is None else _factor(cache, "--cache"),
        long_prompts=None if long_prompts is None else _long_prompts(long_prompts),
        prefill_replicas=0 if prefill_replicas is None else _replicas(prefill_replicas, "--prefill-replicas"),
        tenant_rate=None if tenant_rate is None else _tenant_rate(tenant_rate),
    )


def _factor(text: str, option: str) -> float:
    if not re.fullmatch(_DECIMAL, text) or not 1 / MAX_FACTOR <= float(text) <= MAX_FACTOR:
        raise LaggardError(f"{option} {text[:40]!r} is no multiple of today's; give {1 / MAX_FACTOR} to {MAX_FACTOR}")
    return float(text)


def _replicas(text: str, option: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_REPLICAS:
        raise LaggardError(f"{option} has {text[:40]!r} for a number of replicas; give 1 to {MAX_REPLICAS}")
    return int(text)


def _long_prompts(text: str) -> tuple[int, int]:
    tokens, has_count, count = text.partition(":")
    if not re.fullmatch("[1-9][0-9]{0,8}", tokens):
        raise LaggardError(
            f"--long-prompts {text[:40]!r} has no length; write it like 4096, or 4096:2 for two replicas"
        )
    return int(tokens), _replicas(count, "--long-prompts") if has_count else 1


def _tenant_rate(text: str) -> tuple[str, float]:
    tenant, _, rate = text.rpartition("=")
    if not 0 < len(tenant) <= MAX_LABEL_CHARS or not re.fullmatch(_DECIMAL, rate) or not float(rate):
        raise LaggardError(f"--tenant-rate {text[:40]!r} lacks a part; write it like acme=2.5, in requests a second")
    return tenant, float(rate)


def typed(flags: Mapping[str, str], scheduler: Scheduler) -> Flags:
    """Those that can be replayed and have a value that can be read."""
    found: Flags = {}
    for name, flag in scheduler.flags.items():
        if name in flags and (value := _value(flags[name].lower(), flag)) is not None:
            found[name[2:]] = is_on(value) if flag.kind is bool else flag.kind(value)
    return found


def to_paste(flags: Flags) -> str:
    """For the engine's command line. A switch that is to be off is only left out there."""
    return " ".join(
        f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items() if value is not False
    )


def in_words(change: Change, scheduler: Scheduler, now: Flags, replicas_now: int) -> str:
    parts = []
    for name, value in typed(change.flags, scheduler).items():
        if isinstance(value, bool):
            parts.append(f"--{name}" if value else f"no --{name}")
        else:
            parts.append(f"--{name} {value}" + (f" (now {now[name]})" if name in now else ""))
    if change.load != 1:
        parts.append(f"{change.load:g} times the load")
    if change.replicas not in (None, replicas_now):
        parts.append(f"{several(change.replicas or 0, 'replica')} (now {replicas_now})")
    if change.cache != 1:
        parts.append(f"{change.cache:g} times the KV cache")
    if change.long_prompts:
        tokens, count = change.long_prompts
        parts.append(f"{several(count, 'further replica')} for prompts of {tokens:,} tokens or more")
    if change.prefill_replicas:
        parts.append(f"{several(change.prefill_replicas, 'further replica')} for all prefills")
    if change.tenant_rate:
        parts.append(f"tenant {change.tenant_rate[0]} held to {change.tenant_rate[1]:g} requests/s")
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing changed"


def as_arguments(change: Change) -> list[str]:
    """Those of `laggard whatif`."""
    options = [
        *(("--set", f"{name[2:]}={value}") for name, value in change.flags.items()),
        ("--load", change.load != 1 and f"{change.load:g}"),
        ("--replicas", change.replicas),
        ("--cache", change.cache != 1 and f"{change.cache:g}"),
        ("--long-prompts", change.long_prompts and "{}:{}".format(*change.long_prompts)),
        ("--prefill-replicas", change.prefill_replicas),
        ("--tenant-rate", change.tenant_rate and "{}={:g}".format(*change.tenant_rate)),
    ]
    return [str(word) for option in options if option[1] for word in option]
