import re
from html.parser import HTMLParser

import pytest

from laggard.cli.demo.player import RECORDING

HOSTILE = "<img src=x onerror=alert(1)></style><script>'\u202e"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def log(tmp_path):
    rows = [f"{HOSTILE}{n},{HOSTILE}{n % 2},{HOSTILE},{1770000000 + n},{100 + n}" for n in range(9)]
    (path := tmp_path / "log.csv").write_text("\n".join(["request_id,run,tenant,start_time,latency_ms", *rows]))
    return path


def test_a_recordings_page_has_the_finding_the_advice_and_charts(cli, tmp_path):
    report = cli("report", RECORDING, "--json", "--html", tmp_path / "a.html").json()
    page = Page(tmp_path / "a.html")
    assert all(report["headline"][line] in page.text for line in ("missed", "why", "fix"))
    assert report["hit"]["sentence"] in page.text
    assert all(cause["advice"] in page.text for cause in report["causes"])
    assert report["slowest"][0]["id"] in page.text
    assert page.tags.count("svg") >= 4
    assert (tmp_path / "a.html").stat().st_size < 100_000


def test_text_stays_text_and_nothing_is_fetched(cli, log, tmp_path):
    assert cli("report", log, "--html", tmp_path / "a.html").code == 0
    page, source = Page(tmp_path / "a.html"), (tmp_path / "a.html").read_text()
    assert HOSTILE[:-1] in page.text
    assert "\u202e" not in source
    assert {"script", "img", "link", "iframe"}.isdisjoint(page.tags)
    assert {"src", "href", "onerror"}.isdisjoint(page.attributes)
    assert not re.search(r"url\(|@import", source)
    assert "default-src 'none'" in source


def test_an_empty_range_still_makes_a_page(cli, log, tmp_path):
    done = cli("report", log, "--start", "2100-01-01T00:00:00Z", "--html", tmp_path / "a.html")
    assert "There are requests from 2026" in done.out
    assert "No requests in this range." in Page(tmp_path / "a.html").text


def test_only_a_page_is_ever_replaced(cli, log, tmp_path):
    (tmp_path / "link.html").hardlink_to(log)
    (tmp_path / "result.json").write_text("{}")
    (tmp_path / "old.html").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("log.csv", "link.html", "result.json", ".", "nowhere/a.html"):
        assert cli("report", log, "--html", tmp_path / name).code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert cli("report", log, "--html", tmp_path / "old.html").code == 0
    assert set(tmp_path.iterdir()) == set(before)
    assert "h1" in Page(tmp_path / "old.html").tags
