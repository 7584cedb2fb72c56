import re
import subprocess
import sys
from pathlib import Path

from laggard.settings import FIELDS

ROOT = Path(__file__).parents[1]


def settings_table():
    rows = [f"| `{name}` | {field.metadata['about']} | {shown(field.default)} |" for name, field in FIELDS.items()]
    return "\n".join(["| Setting | Meaning | Default |", "|---|---|---|", *rows])


def shown(default):
    return f"`{str(default).lower()}`" if isinstance(default, int | float | str) and default != "" else ""


def test_the_reference_lists_every_setting():
    assert settings_table() in (ROOT / "docs/reference.md").read_text(), f"paste this:\n{settings_table()}"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("[a-z]*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_sdks_example_records_a_request(up):
    [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/sdk.md").read_text())
    socket = re.search(r"LAGGARD_SOCKET=(.+)", up.wait_until(lambda: "LAGGARD_SOCKET" in up.log and up.log))[1]
    subprocess.run([sys.executable, "-c", example], env={"LAGGARD_SOCKET": socket}, check=True)
    up.wait_until(lambda: up.rows("requests"))
    spans = up.client.get("request", id="req-1")["spans"]
    assert [span["phase"] for span in spans] == ["frontend", "queue", "prefill", "decode", "frontend", "network"]
