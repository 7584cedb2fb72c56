"""Commands and flags."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from laggard import __version__
from laggard.errors import LaggardError
from laggard.runtime.config.settings import FIELDS, Settings, flag_of

_CREDENTIALS = ("write_token_file", "read_token_file", "tls_ca")
_LISTEN = ("host", "allow_anonymous", "tls_cert", "tls_key")
_STORE = ("clickhouse", "cluster", "store_gb", "store_memory_mb", "judges", "histograms")
_COLLECTOR = ("data", "port", "grpc_port", *_LISTEN, *_CREDENTIALS, *_STORE, "slo", "webhook", "dashboard_url")
_AGENT = ("socket", "replica", "labels", "tenant_header", "gpu_hz", "own_gpus", "scrape", "spool_mb")
_PROXY = ("upstream", "proxy_port", "route_header", "drain_s")
_DASHBOARD = ("dashboard_port", "dashboard_url")
_UP = (*_COLLECTOR, "dashboard_port", *_AGENT, *_PROXY)
_FIND_COLLECTOR = ("collector", "port", *_CREDENTIALS)
_METAVARS = {"data": "DIR", "socket": "PATH", "tenant_header": "NAME", "route_header": "NAME", "slo": "OBJECTIVE"}
_METAVARS |= dict.fromkeys(("clickhouse", "collector", "upstream", "scrape", "webhook"), "URL")
_METAVARS |= dict.fromkeys(("tls_cert", "tls_key", "tls_ca"), "FILE") | {
    "histograms": "BY",
    "cluster": "NAME",
    "labels": "NAME=VALUE",
}
_FILES = "files or recording folders of one run, - for standard input"
_SOURCES = f"{_FILES}, or a collector's URL (default: the local collector)"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Otherwise `--time-zone -08:00` and `--column -:e2e=2` would read as two flags each.
        self._negative_number_matcher = re.compile(r"-[\d:=]")

    def error(self, message: str) -> NoReturn:
        # What follows an unknown flag may be a token, and a URL may hold one.
        if message.startswith("unrecognized") and (flags := re.findall(r"(?<= )--[\w-]+", message)):
            message = f"unrecognized arguments: {' '.join(flags)}"
        message = re.sub(r"://[^\s']*", "://…", message)
        raise LaggardError(f"{message}; see `{self.prog} --help`")


def settings_of(args: argparse.Namespace, passed_over: Callable[[str], None] | None = None) -> Settings:
    from laggard.runtime.config.loading import load_settings  # With all its parsers, which `--help` can do without.

    return load_settings(vars(args), args.config, passed_over)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="laggard", description="Says why the P99 of a served model is bad.")
    parser.add_argument("--version", action="version", version=f"laggard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def group(name: str, about: str) -> Any:
        return commands.add_parser(name, help=about, description=about).add_subparsers(metavar="ACTION", required=True)

    def command(name: str, handler: str, about: str, *settings: str, under: Any = commands) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a later flag shares it.
        sub: argparse.ArgumentParser = under.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(handler=handler, needs_readers=False)
        sub.add_argument("--config", metavar="FILE", help="TOML file of settings")
        for setting in dict.fromkeys(settings):
            field = FIELDS[setting]
            flag, about = flag_of(setting), field.metadata["about"]
            metavar = _METAVARS.get(setting, setting.rpartition("_")[2].upper())
            if field.default_factory in (list, dict):
                sub.add_argument(flag, action="append", dest=setting, metavar=metavar, help=f"{about} (repeatable)")
            elif field.type is bool:
                sub.add_argument(flag, action="store_const", const=True, help=about)
            else:
                about += f" (default: {field.default})" if field.default else ""
                sub.add_argument(flag, type=type(field.default), metavar=metavar, help=about)
        return sub

    run = command("run", "run:run", "Start Laggard, then an engine with recording on", *_UP)
    up = command("up", "parts:up", "Start collector, agent and dashboard", *_UP)
    demo = command("demo", "demo.command:demo", "Start Laggard and play a real vLLM recording through it", *_UP)
    for sub in (run, up, demo):
        sub.add_argument("--no-dashboard", dest="dashboard", action="store_const", const=False, help="Leave it out")
    run.add_argument("engine", nargs=argparse.REMAINDER, metavar="-- CMD...", help="Such as: -- vllm serve MODEL")
    demo.add_argument("--exit", action="store_true", help="Stop after the report")

    report = command("report", "report:report", "What is missed, why, and what to set", "slo", *_FIND_COLLECTOR)
    report.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    report.add_argument("--all", action="store_true", help="Show every table and note, and not one screen")
    report.add_argument("--markdown", action="store_true", help="Print an incident summary to paste")
    report.add_argument("--watch", action="store_true", help="Print it again every 2 s")
    report.add_argument("--html", metavar="FILE", help="Also write one self-contained page, with charts")

    explain = command("explain", "explain:explain", "Why single requests were slow, and who did it", *_FIND_COLLECTOR)
    explain.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    which = explain.add_mutually_exclusive_group()
    which.add_argument("--id", help="A response's id, an X-Request-Id or a trace id, or the start of one")
    which.add_argument("--slowest", type=int, default=5, metavar="N", help="The slowest N (default: 5)")
    which.add_argument("--all", action="store_true", help="Every request, in the order in which they ended")

    about = "Only these requests: tenant, model, replica, route, shape or label.NAME (repeatable)"
    for sub in (report, explain):
        sub.add_argument("--only", action="append", metavar="KEY=VALUE", help=about)

    store = command("import", "files.upload:import_", "Store files in a collector, once", *_FIND_COLLECTOR)
    store.add_argument("sources", nargs="+", metavar="SOURCE", help=_FILES)
    export = command("export", "export:export", "Write a time range as a recording folder", *_FIND_COLLECTOR)
    export.add_argument("folder", metavar="DIR", help="a new or empty folder")

    compare = command("compare", "compare:compare", "Whether a change helped", *_FIND_COLLECTOR)
    about = (
        "A file, a recording folder, a collector's URL or @BASELINE. Narrow it, or the local collector, with terms "
        "after commas: replica=a, label.version=2, run=3, 1h, 2h..1h, TIME..TIME"
    )
    compare.add_argument("before", nargs="?", metavar="BEFORE", help=about)
    compare.add_argument("after", nargs="?", metavar="AFTER", help="Likewise")
    about = "Compare before and after the last restart or change, of the one side given or the local collector"
    compare.add_argument("--last-change", action="store_true", help=about)
    about = "Keep the one side given as a baseline: @NAME from then on, or a file if NAME ends in .baseline"
    compare.add_argument("--pin", metavar="NAME", help=about)
    compare.add_argument("--data", metavar="DIR", help="The data folder, which holds the named baselines")
    for sub in (store, compare):
        sub.set_defaults(needs_readers=True)

    about = "The same traffic under other flags, load or replicas; fan-out and hedging"
    whatif = command("whatif", "whatif:whatif", about, *_FIND_COLLECTOR)
    for flag, metavar, about in (
        ("--set", "FLAG=VALUE", "Replay with this flag of the engine's, such as max-num-seqs=32"),
        ("--fan-out", "N", "Wait for the slowest of N calls"),
        ("--hedge", "DELAY", "Send a second copy after a delay, such as 200ms or p95"),
        ("--without", "CAUSE|tenant=NAME", "Take away a cause, or a tenant and the time blamed on it"),
    ):
        whatif.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{about} (repeatable)")

    for flag, metavar, about in (
        ("--load", "X", "Replay with X times the traffic"),
        ("--replicas", "N", "Replay on N replicas"),
        ("--cache", "X", "Replay with X times the KV cache"),
        (
            "--long-prompts",
            "TOKENS[:N]",
            "Replay with prompts of this length or more on N further replicas (default: 1)",
        ),
        ("--prefill-replicas", "N", "Replay with all prefills on N further replicas"),
        ("--tenant-rate", "NAME=RATE", "Replay with one tenant held to so many requests a second"),
    ):
        whatif.add_argument(flag, metavar=metavar, help=about)
    about = "The engine's flags that meet the objectives: exit 1 if none do"
    tune = command("tune", "tune:tune", about, "slo", *_FIND_COLLECTOR)
    for sub in (whatif, tune):
        about = "A flag that the engine ran with, where the rows do not say (repeatable)"
        sub.add_argument("--recorded-with", action="append", default=[], metavar="FLAG=VALUE", help=about)
        about = "Only this model or replica (repeatable)"
        sub.add_argument("--only", action="append", metavar="KEY=VALUE", help=about)

    about = "A release gate: exit 1 on a missed objective"
    check = command("check", "check:check", about, "slo", *_FIND_COLLECTOR)
    about = "Propose objectives from a baseline, by default the last week"
    suggest = command("suggest", "suggest:slo_suggest", about, *_FIND_COLLECTOR, under=group("slo", "Objectives"))
    for sub in (whatif, tune, check, suggest):
        sub.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    about = "Send a sample alert to each webhook"
    command("test", "alert:test", about, "webhook", "data", "dashboard_url", under=group("alert", "Alerts"))

    about = "The dashboard alone, on a collector or on files"
    dashboard = command("dashboard", "parts:dashboard", about, *_LISTEN, *_DASHBOARD, *_FIND_COLLECTOR, "slo")
    dashboard.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    for sub in (report, explain, store, compare, whatif, tune, check, suggest, dashboard):
        about = "Which column of a log holds a field, by name or number, such as e2e=took:ms (repeatable)"
        sub.add_argument("--column", action="append", metavar="[FILE:]FIELD=COLUMN[:UNIT]", help=about)
        about = "Of times that name none: Asia/Tokyo, +09:00, UTC or local (repeatable)"
        sub.add_argument("--time-zone", action="append", metavar="[FILE=]ZONE", help=about)
        sub.add_argument("--run", metavar="NAME|N", help="Only this run of a file that holds several")
    for sub in (report, explain, export, whatif, tune, check, suggest):
        sub.add_argument("--since", metavar="90s|15m|1h|30d", help="Before now (default: 24h; for files, all)")
        sub.add_argument(
            "--start", metavar="TIME", help="Such as 03:57, in this machine's zone, or 2026-03-01T03:00:00Z"
        )
        sub.add_argument("--end", metavar="TIME")

    for sub in (check, compare, export):
        about = "How long to wait for sources that are behind, before exit 2 (default: %(default)s)"
        sub.add_argument("--wait", default="30s", metavar="0|90s|5m", help=about)
        about = "Answer from what is stored, and say what is missing"
        sub.add_argument("--allow-incomplete", action="store_true", help=about)

    about = "What can be seen here, what cannot, and how to turn it on"
    doctor = command("doctor", "doctor:doctor", about, *_FIND_COLLECTOR, "data", "socket")
    for sub in (report, explain, store, export, doctor, compare, whatif, tune, check, suggest):
        sub.add_argument("--json", action="store_true", help="Print JSON only")
    switch = command("recording", "switch:recording", "Turn recording on or off in running engines", "data", "socket")
    switch.add_argument("state", nargs="?", choices=("on", "off"), help="Without it, say how it stands")

    command("agent", "parts:agent", "The sidecar alone", "data", *_FIND_COLLECTOR, *_AGENT)
    about = "The timing proxy alone"
    command("proxy", "parts:proxy", about, "data", "host", "allow_anonymous", *_PROXY, *_FIND_COLLECTOR, *_AGENT)
    about = "The collector and its store alone"
    command("collector", "parts:collector", about, *_COLLECTOR, "evaluate", "dashboard_port")
    about = "Copy the embedded store to a ClickHouse server"
    command("move", "move:move", about, "data", "clickhouse", "cluster", "store_memory_mb")
    about = "Write the recorder to a folder, for the PYTHONPATH of an engine in another container"
    command("recorder", "run:recorder", about).add_argument("folder", metavar="DIR")
    return parser
