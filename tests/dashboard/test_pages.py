import colorsys
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.dashboard import colours
from laggard.dashboard.tables import Cell, as_csv
from laggard.dashboard.text import html_sentence
from laggard.diagnosis.causes import BY_NAME
from laggard.records.colours import GREY, PHASE_COLOURS
from laggard.records.latency import PHASES
from laggard.records.verdicts import OWN, UNEXPLAINED


def downloaded(value):
    return list(csv.reader(io.StringIO(as_csv([{"a": value}]).decode("utf-8-sig"), newline="")))[1][0]


def test_every_cause_has_a_look_of_its_own():
    assert colours.LOOKS.keys() == {*BY_NAME, OWN, UNEXPLAINED}
    assert len(set(map(colours.swatch, colours.LOOKS))) == len(colours.LOOKS)


def test_no_phase_has_the_hue_of_a_cause():
    def degrees(colour):
        return 360 * colorsys.rgb_to_hls(*bytes.fromhex(colour[1:]))[0]

    assert tuple(PHASE_COLOURS) == PHASES
    causes = {degrees(look.colour) for look in colours.LOOKS.values() if look.colour != GREY}
    assert min(abs(degrees(phase) - cause) for phase in PHASE_COLOURS.values() for cause in causes) > 20


@pytest.mark.parametrize(
    "text",
    ["=1+1", " =A1", "+1", "-2", "@SUM(A1)", "\tx", "12345678901234567890", "007", "12e345", "1-2", "TRUE", "mar-1"],
)
def test_a_download_keeps_as_text_what_a_spreadsheet_would_change(text):
    assert downloaded(text) == f"'{text}"


def test_a_download_has_plain_names_and_whole_numbers():
    values = ["cmpl-12e4", 'é,"x"', -1.5, 1234567, None, Cell("1.23 s*", fields={"ms": 1234.5})]
    assert list(map(downloaded, values)) == ["cmpl-12e4", 'é,"x"', "-1.5", "1234567", "", "1234.5"]


@given(st.text("<>&`-a\"' /img"))
def test_a_sentence_gains_no_tag_but_code(text):
    assert "<" not in html_sentence(text).replace("<code>", "").replace("</code>", "")


def test_a_collector_and_a_file_together_are_refused_in_one_line(cli, tmp_path):
    result = cli("dashboard", "http://127.0.0.1:1", tmp_path / "a.csv")
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert "cannot be joined" in result.err
