"""Lists the public API as the code has it. `python -m tests.formats.public_api` rewrites the committed listing."""

import argparse
import contextlib
import inspect
import io
import json
import re
from dataclasses import replace
from pathlib import Path

from laggard import sdk
from laggard.alerts.webhooks.post import FORMATS
from laggard.cli import main
from laggard.cli.demo.player import RECORDING
from laggard.cli.parser import build_parser
from laggard.records import metrics, wire
from laggard.runtime.config.settings import FIELDS, Settings
from tests.formats.samples import samples
from tests.formats.scene import FIRING, T0

DOCS = Path(__file__).parents[2] / "docs"
LISTING = DOCS / "public-api.txt"
HEADER = "# The public API: see reference/. Written by `python -m tests.formats.public_api`. A * stands for any name.\n"
# Objects whose keys are the names of latencies, phases, labels and the like.
BY_NAME = re.compile(
    r"report\.(failures|dropped|(shapes|slowest)\.latency_ms|slowest\.labels|flows\.phases|gpus\.throttled_ms)"
    r"|.*(mean_ms|shares|without_ms|by_latency|distributions)"
)


def sdk_members():
    recorder = sdk.Recorder()
    made = (recorder, recorder.request("r"), recorder.step({}), recorder.rank(0), recorder.scheduler())
    yield from (("sdk", name) for name in sdk.__all__)
    yield "sdk Recorder", _signature("Recorder", sdk.Recorder)
    pages = (DOCS / "ways-in/recorder.md", DOCS.parent / "src/laggard/engines/README.md")
    documented = "".join(page.read_text() for page in pages)
    for each in made:
        for name, member in inspect.getmembers(each):
            if name == "__enter__" or re.search(rf"`(with )?{name}[(`]", documented):
                yield f"sdk {type(each).__name__}", _signature(name, member) if callable(member) else name


def _signature(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}".replace(" ", "")


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, sub in action.choices.items():
                yield parser.prog, name
                yield from commands(sub)
        elif action.dest != "help" and action.help != argparse.SUPPRESS:
            yield from ((parser.prog, name) for name in action.option_strings or [action.dest.upper()])


def settings():
    yield from (("settings", name) for name in FIELDS)
    in_engine = (wire.SOCKET_ENV, wire.REPLICA_ENV, wire.TENANT_HEADER_ENV, wire.SAMPLE_COLLECTIVES_ENV)
    yield from (("environment", name) for name in (*Settings().as_environment(), *in_engine))


def routes():
    """As the reference has them. A test calls each."""
    found = re.findall(r"(?m)^\| `(GET|POST) (/[^`?]*)", (DOCS / "reference/http.md").read_text())
    return [(f"routes {method}", path) for method, path in found]


def prometheus():
    for value in vars(metrics).values():
        for each in value.values() if isinstance(value, dict) else [value]:
            if isinstance(family := getattr(each, "family", each), metrics.Family):
                yield f"metrics {family.kind}", f"{family.name}{{{','.join(family.labels)}}}"


def json_keys():
    """Those that the docs name."""
    sample = samples("recording")[0] / "recording"
    quoted = re.findall(r"`([^`\n]+)`", (DOCS / "reference/json.md").read_text())
    documented = {key for text in quoted for key in text.split("[].")} | {text.removesuffix("[]") for text in quoted}
    for arguments in (
        ["report", RECORDING],
        ["report", sample],
        ["explain", RECORDING, "--slowest", "50"],
        ["compare", RECORDING, RECORDING],
        ["check", RECORDING, "--slo", "e2e p99 < 1ms"],
    ):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main([*map(str, arguments), "--json"])
        for line in out.getvalue().splitlines():
            yield from (pair for pair in _keys(arguments[0], json.loads(line)) if pair[1] in documented)
    yield from _keys("webhook", FORMATS["webhook"].body(replace(FIRING, labels={}), T0))


def _keys(path, value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(path, each)
    for key, each in value.items() if isinstance(value, dict) else ():
        if not BY_NAME.fullmatch(path):
            yield f"json {path}", key
        yield from _keys(f"{path}.{'*' if BY_NAME.fullmatch(path) or path == 'report.latency_ms' else key}", each)


def current():
    """Pairs of a group and a name in it."""
    return {*sdk_members(), *commands(build_parser()), *settings(), *routes(), *prometheus(), *json_keys()}


def listed():
    lines = (line.partition(": ") for line in LISTING.read_text().splitlines() if not line.startswith("#"))
    return {(group, name) for group, _, names in lines for name in names.split()}


def as_text(pairs):
    groups = sorted({group for group, _ in pairs})
    return "".join(f"{group}: {' '.join(sorted(name for own, name in pairs if own == group))}\n" for group in groups)


if __name__ == "__main__":
    now = current()
    if LISTING.exists() and (gone := listed() - now):
        print(f"Removed or changed, which breaks those who use it:\n{as_text(gone)}")
    LISTING.write_text(HEADER + as_text(now))
