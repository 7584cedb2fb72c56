"""`laggard doctor`: what can be seen here, what cannot, and how to turn it on."""

import argparse
import json
import os
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple, cast

from laggard.cli.extras import MODULES, require
from laggard.cli.parser import settings_of
from laggard.cli.switch import ask_agent
from laggard.errors import LaggardError
from laggard.records.alerts import NO_EVALUATOR
from laggard.records.answers.health import Behind, Health, HeardAgent, HeardProcess
from laggard.records.engines import ENGINES
from laggard.records.rows import PROXY, Process
from laggard.records.summary import UNDER_CUDA
from laggard.records.times import PROCESS_SILENT, SECOND
from laggard.reports.wording import SILENT_S, who_is_behind
from laggard.runtime.client import client_for
from laggard.runtime.config.settings import Settings
from laggard.runtime.escaping import plain
from laggard.runtime.units import lasting

_STARTS = "`laggard run -- vllm serve MODEL` or `laggard run -- sglang serve MODEL`"
_OTHER_WAYS = (
    ("gauges", "scrapes", "for an engine's queue and cache without the plugin, give --scrape URL"),
    ("flows", "flows", "for the time around a model call, send the application's spans here by OTLP"),
)


class Finding(NamedTuple):
    part: str
    ok: bool
    detail: str


def doctor(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    findings = dict.fromkeys(
        [*_extras(), *_installed_engines(), *_agent(settings), *_collector(settings), *_this_host()]
    )
    if args.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
    else:
        for part, ok, detail in findings:
            print(f"{'ok' if ok else 'NO':3}{part:11}{plain(detail)}")
    return 0


def _extras() -> Iterator[Finding]:
    installed = []
    for extra in MODULES:
        try:
            require(extra)
            installed.append(extra)
        except LaggardError as error:
            yield Finding("install", False, str(error))
    yield Finding("install", True, ", ".join(["recorder", *installed]))


def _installed_engines() -> Iterator[Finding]:
    """Only those in this environment. An old engine elsewhere reports its own version as too old."""
    for package, engine in ENGINES.items():
        for found in metadata.distributions(name=package):
            if engine.is_too_old(found.version):
                fix = f"upgrade {engine.title} to {engine.oldest} or later"
                yield Finding("install", False, f"{engine.title} {found.version} is too old to record; {fix}")


def _agent(settings: Settings) -> Iterator[Finding]:
    try:
        on = ask_agent(settings.socket_path)
        state = "recording is on" if on else "recording is off; turn it on with `laggard recording on`"
        yield Finding("agent", on, f"at {settings.socket_path}; {state}")
    except LaggardError as error:
        yield Finding("agent", False, str(error))


def _collector(settings: Settings) -> Iterator[Finding]:
    client = client_for(settings, timeout_s=10)
    try:
        health, alerts = cast(Health, client.get("health")), client.get("alerts")
    except LaggardError as error:
        yield Finding("collector", False, str(error))
        return
    if "behind" not in health:  # An older collector's answer lacks this and other fields that are read below.
        yield Finding("collector", False, f"at {client.url} is older than this command; upgrade the collector")
        return
    rows = health["tables"]["requests"]["rows"]
    yield Finding("collector", True, f"at {client.url}, with {rows:,} requests in {health['store']}")
    if alerts["evaluator"] is None:
        yield Finding("alerts", False, NO_EVALUATOR)
    for agent in health["agents"]:
        yield from _shipping(agent, health["behind"])
    live = [process for process in health["processes"] if process["age_s"] < PROCESS_SILENT / SECOND]
    yield from _engines([process for process in live if process["process"] != PROXY])
    yield from _proxies([process for process in live if process["process"] == PROXY])
    for table, part, how in _OTHER_WAYS:
        rows = health["tables"][table]["rows"]
        yield Finding(part, bool(rows), f"{rows:,} stored" if rows else f"none; {how}")
    for dropped in health["dropped"]:
        yield Finding("drops", False, dropped["sentence"])
    if not health["dropped"]:
        yield Finding("drops", True, "none in the last 24 hours")


def _shipping(agent: HeardAgent, behind: list[Behind]) -> Iterator[Finding]:
    """`agent` is its last stored heartbeat."""
    name = f"agent {agent['agent']}" + (f" on {agent['host']}" if agent["host"] not in ("", agent["agent"]) else "")
    ago = f"{lasting(max(0, agent['age_s']) * SECOND)} ago"
    own = [each for each in behind if each["name"] == agent["agent"] and (each["host"] or "") == agent["host"]]
    if agent["stopping"]:
        yield Finding("shipping", True, f"{name} stopped in good order {ago}")
    elif own and own[0]["silent_s"] < SILENT_S:
        yield Finding("shipping", False, f"{who_is_behind(own)}; if that grows, give the collector more CPU")
    elif agent["age_s"] < SILENT_S:
        yield Finding("shipping", True, f"{name} last reported {ago}")
    else:
        yield Finding("shipping", False, f"{name} last reported {ago}; check that it runs and reaches this collector")
    if abs(ahead_ns := (agent["host_ns"] or agent["t_ns"]) - agent["t_ns"]) >= SECOND:
        off = f"is {lasting(abs(ahead_ns))} {'ahead of' if ahead_ns > 0 else 'behind'} the collector's"
        mend = "its rows are corrected, but spans and logs from that host are not; run NTP on both hosts"
        yield Finding("clock", False, f"the clock of {name} {off}; {mend}")


def _engines(processes: list[HeardProcess]) -> Iterator[Finding]:
    if not processes:
        yield Finding("engine", False, f"none reports; start one with {_STARTS}")
    for replica in sorted({process["replica"] for process in processes}):
        own = sorted((each for each in processes if each["replica"] == replica), key=lambda each: each["process"])
        names = ", ".join(process["process"] + (f" on {process['gpu']}" if process["gpu"] else "") for process in own)
        yield Finding("engine", True, f"{replica} runs {own[0]['engine'] or 'an engine'} {own[0]['version']}: {names}")
        yield from (Finding("engine", False, line) for process in own for line in process["not_visible"])


def _proxies(processes: list[HeardProcess]) -> Iterator[Finding]:
    if not processes:
        yield Finding("proxy", False, "none reports; to time any engine from the user's side, give --upstream URL")
    for process in processes:
        yield Finding("proxy", True, f"one reports from {process['replica']}")
        yield from (Finding("proxy", False, line) for line in process["not_visible"])


def _this_host() -> Iterator[Finding]:
    try:
        require("agent")
    except LaggardError:
        return
    from laggard.agent.gpu_probes import survey
    from laggard.agent.host import ProcessProbe

    sample = ProcessProbe(os.getpid()).sample(0, Process(0, "doctor"))
    for what, value, needs in (
        ("run-queue wait", sample and sample.runqueue_wait_ns, "a Linux kernel with /proc/PID/schedstat"),
        ("CPU quota throttling", sample and sample.throttled_ns, "a cgroup with the cpu controller"),
    ):
        yield Finding("host", value is not None, f"{what} {'can be read' if value is not None else f'needs {needs}'}")
    gpus, unseen = survey(5)
    yield from (Finding("gpu", True, f"{gpu.name} {gpu.uuid}") for gpu in gpus)
    yield from (Finding("gpu", False, line) for line in unseen)
    timed = "rank's step time is measured with CUDA events, also under CUDA graphs."
    yield Finding("cuda", bool(gpus), f"Each {timed}" if gpus else f"No GPU was found here. On one, each {timed}")
    yield Finding("cuda", False, UNDER_CUDA)
