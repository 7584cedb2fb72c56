import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from laggard.diagnosis.causes import BY_NAME, LOOKS
from laggard.grafana.__main__ import main
from laggard.records.summary import TimeRange
from laggard.runtime import links
from tests.grafana import expand

SCHEMA = Path(__file__).parent / "schema"
SOURCES = ("clickhouse", "prometheus")
EVERY = {f"{source}-{name}": each for source in SOURCES for name, each in expand.dashboards(source).items()}
FAULTS = {  # Each replaces a piece of a sound dashboard.
    "wrong-type": ('"schemaVersion": 41', '"schemaVersion": "41"'),
    "misspelt-key": ('"gridPos"', '"gridPosition"'),
    "unknown-value": ('"drawStyle": "bars"', '"drawStyle": "columns"'),
    "misspelt-option": ('"graphMode"', '"grafMode"'),
}


def files(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.glob("*/**/*.*")}


def test_the_committed_files_are_what_the_code_writes(tmp_path):
    main([str(tmp_path)])
    assert files(tmp_path) == files(expand.FOLDER), "run `python -m laggard.grafana grafana`"


@pytest.mark.parametrize("arguments", [["out", "--dashboard-url", "laggard:8501"], ["a-file"]])
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    Path("a-file").touch()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.fullmatch(r"laggard: .+; .+\n", capsys.readouterr().err)


def test_a_slow_request_links_to_its_trace(tmp_path):
    main([str(tmp_path), "--dashboard-url", "https://laggard.example/tail/"])
    dashboard = json.loads((tmp_path / "clickhouse/dashboards/slow.json").read_text())
    [column] = [o for o in dashboard["panels"][-1]["fieldConfig"]["overrides"] if o["matcher"]["options"] == "id"]
    row = {"__data.fields.id": "a&b=#1/é", "__data.fields.ended_ns": 2**62 + 1, "__from": 5, "__to": 9}
    url = expand.interpolate(column["properties"][0]["value"][0]["url"], expand.defaults(dashboard) | row)
    time = TimeRange(5 * 10**6, 9 * 10**6)
    assert url == links.request_link("https://laggard.example/tail", time, "a&b=#1/é", 2**62 + 1)


def test_every_cause_has_its_one_colour():
    hues = {cause: look.colour for cause, look in LOOKS.items()}
    hues["no verdict"] = hues["own"]
    assert hues.keys() >= BY_NAME.keys()
    for source in SOURCES:
        for title in ("Where the tail's time went", "Tail time by cause"):
            overrides = expand.panel(source, "overview", title)["fieldConfig"]["overrides"]
            assert {o["matcher"]["options"]: o["properties"][0]["value"]["fixedColor"] for o in overrides} == hues


def test_grafanas_schema_takes_the_dashboards_and_refuses_faulty_ones(tmp_path):
    compiler = SCHEMA / "node_modules/typescript/bin/tsc"
    if not (shutil.which("node") and compiler.exists()):
        pytest.skip("needs Node.js and `npm install --prefix tests/grafana/schema`")
    texts = {name: json.dumps(dashboard) for name, dashboard in EVERY.items()}
    texts |= {name: texts["prometheus-overview"].replace(*change, 1) for name, change in FAULTS.items()}
    for name, text in texts.items():
        header = f"import type {{ Dashboard }} from {json.dumps(str(SCHEMA / 'checked'))};"
        (tmp_path / f"{name}.ts").write_text(f"{header}\nexport const dashboard: Dashboard = {text};")
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--lib", "es2020", "--module", "preserve"]
    command = ["node", compiler, *flags, *(f"{name}.ts" for name in texts)]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(re.findall(r"(?m)^(\S+)\.ts\(", said)) == FAULTS.keys(), said[:3000]
