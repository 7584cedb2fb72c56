import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from laggard.cli.demo.player import RECORDING
from laggard.diagnosis.causes import CAUSES
from laggard.records.engines import EngineSettings
from laggard.runtime.config.loading import load_settings
from laggard.runtime.config.settings import FIELDS, Settings
from tests.support.manual import DOCS, PAGES, ROOT, anchors, blocks, prose

CHAPTERS = ("get-started", "ways-in", "causes", "alerts", "deploy", "reference", "architecture", "contributing")


def settings_table():
    rows = [f"| `{name}` | {field.metadata['about']} | {shown(field.default)} |" for name, field in FIELDS.items()]
    return "\n".join(["| Setting | Meaning | Default |", "|---|---|---|", *rows])


def shown(default):
    return f"`{str(default).lower()}`" if isinstance(default, int | float | str) and default != "" else ""


def links(page):
    """Each with the file that it leads to, and its anchor."""
    for link in re.findall(r"]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page.resolve(), anchor


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target / "README.md" if target.is_dir() else target))


def test_the_reference_lists_every_setting():
    assert settings_table() in (DOCS / "reference/README.md").read_text(), f"paste this:\n{settings_table()}"


def test_each_cause_is_listed_with_the_fix_that_a_report_gives():
    listed = re.findall(r"(?m)^\| `(\w+)` \| [^|]+ \| ([^|]+) \|$", (DOCS / "causes/README.md").read_text())
    vllm = EngineSettings({}, "vllm")
    fixes = {cause.name: vllm.fill(re.sub(r"\{\w+}", r"`\g<0>`", cause.advice)) for cause in CAUSES}
    assert dict(listed) == fixes


def test_the_readmes_verdict_is_the_demos(cli):
    quoted = " ".join(re.findall(r"(?m)^> (.*)", (ROOT / "README.md").read_text()))
    story, figure = cli("explain", RECORDING, "--slowest", 1, "--json").json()["story"], r"([\d.]+) (?=m?s\b)"
    assert re.sub(figure, "", quoted) == re.sub(figure, "", story)
    figures = [[float(each) for each in re.findall(figure, text)] for text in (quoted, story)]
    assert figures[0] == pytest.approx(figures[1], rel=0.02), story


def test_links_lead_somewhere():
    found = [(str(page.relative_to(ROOT)), *link) for page in PAGES for link in links(page)]
    assert any(anchor for *_, anchor in found)
    assert [(page, link) for page, link, target, anchor in found if not leads_somewhere(target, anchor)] == []


def test_the_readme_leads_to_each_chapter_and_each_chapter_to_its_pages():
    assert {path.stem for path in DOCS.iterdir()} == {*CHAPTERS, "images", "public-api"}
    rows = re.findall(r"(?m)^\| \[[^]]+]\(docs/([\w-]+)", (ROOT / "README.md").read_text())
    assert tuple(rows) == CHAPTERS
    for first in DOCS.glob("*/README.md"):
        reached = {first.resolve(), *(target for _, target, _ in links(first))}
        assert [page for page in first.parent.iterdir() if page.resolve() not in reached] == []


def test_pages_that_the_code_names_exist():
    folders = [ROOT / name for name in ("src", "tests", "lab", "benchmarks", "deploy", "examples")]
    files = [path for folder in folders for kind in ("py", "yaml", "sh") for path in folder.rglob(f"*.{kind}")]
    text = "\n".join(path.read_text() for path in [ROOT / "pyproject.toml", *files] if "node_modules" not in path.parts)
    named = set(re.findall(r"(?<![\w/.])docs/[\w/-]+\.md", text))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_targets_and_modules_that_sentences_name_exist():
    text = "\n".join(map(prose, PAGES))
    targets, modules = set(re.findall(r"`make ([\w-]+)", text)), set(re.findall(r"python -m ([\w.]+)", text))
    assert targets and modules
    subprocess.run(["make", "--dry-run", "--directory", ROOT, *targets], check=True, stdout=subprocess.DEVNULL)
    assert [module for module in modules if not find_spec(module)] == []


def test_no_command_hides_in_a_block_of_another_language():
    known = ("sh", "toml", "python", "sql", "text", "mermaid")
    assert [block.place for block in blocks() if block.language not in known] == []


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block.place)
def test_the_config_loads(block, tmp_path):
    (config := tmp_path / "laggard.toml").write_text(block.text)
    assert load_settings({}, str(config)) != Settings()


def test_the_sql_runs(database):
    [example] = blocks("sql")
    assert list(database.rows(example.text.replace("laggard.", f"{database.name}."))) == []


def test_the_sdks_example_records_a_request(up):
    [example] = blocks("python")
    socket = re.search(r"LAGGARD_SOCKET=(.+)", up.wait_until(lambda: "LAGGARD_SOCKET" in up.log and up.log))[1]
    subprocess.run([sys.executable, "-c", example.text], env={"LAGGARD_SOCKET": socket}, check=True)
    up.wait_until(lambda: up.rows("requests"))
    spans = up.client.get("request", id="req-1")["spans"]
    assert [span["phase"] for span in spans] == ["frontend", "queue", "prefill", "decode", "frontend", "network"]
