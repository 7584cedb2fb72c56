import gzip
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.files.tables.moments import Dates
from laggard.files.tables.numbers import duration_reader, with_point
from tests.support.logs import figures, read_log

HEADER = "id,start,latency_ms,prompt_tokens,model\n"
BODY = "a,2026-03-14 10:00:01.250,1234.5,1200,café\nb,2026-03-14 13:00:02.500,350.25,80,café\n"
CLEAN = HEADER + BODY
SEMICOLONS = CLEAN.replace(",", ";")
SPELLINGS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "big-endian": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("1200", "1.200"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "e-notation": CLEAN.replace("1234.5", "1.2345E+03"),
    "title rows": "Load test,,,,\nModel,llama,,,\nExported,2026-03-15,,,\n,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,\n \n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "repeated header": HEADER + BODY.replace("\nb", f"\n{HEADER}b"),
    "units row": HEADER.replace("_ms", "") + ",,ms,-,\n" + BODY,
    "words": "ID , Start Time,Latency [ms],PromptTokens,MODEL\n" + BODY,
    "quoted line end": CLEAN.replace("\n", ',"one\ntwo"\n'),
    "day first": CLEAN.replace("2026-03-14", "14/03/2026"),
    "month first": CLEAN.replace("2026-03-14", "3/14/26").replace("13:00:02.500", "1:00:02.5 PM"),
    "month name": CLEAN.replace("2026-03-14", "14-Mar-2026"),
    "serial days": CLEAN.replace("2026-03-14 10:00:01.250", "46095.4166811343").replace(
        "2026-03-14 13:00:02.500", "46095.5416956019"
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    clean, _ = read_log(tmp_path, CLEAN)
    rows, file = read_log(tmp_path, SPELLINGS[name])
    assert figures(clean) == [1234.5, 350.25]
    assert (rows, file.skipped) == (clean, {})


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_a_first_accent_far_down_is_read_and_only_a_guess_is_noted(tmp_path, encoding):
    text = "latency_ms,model\n" + f"5,{'m' * 200}\n" * 2000 + "5,Müller\n"
    rows, file = read_log(tmp_path, text.encode(encoding))
    assert rows[-1].model == "Müller"
    assert sum("Windows-1252" in note for note in file.notes) == (1 if encoding == "cp1252" else 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('latency_ms,model\n850,a\n"1,234",a\n', "line 3: 1,234 in `latency_ms` is ambiguous"),
        ("latency_ms;model\n850;a\n1.234;a\n", "line 3: 1.234 in `latency_ms` is ambiguous"),
        (CLEAN.replace("2026-03-14", "03/04/2026"), "line 2: .* ambiguous.*--column start=start:dmy"),
        ("start,end\n1.77752E+09,1.77752E+09\n1.77753E+09,1.77753E+09\n", "too coarse"),
        ("start,end\n00:01.3,00:02.5\n", "line 2: '00:01.3' in `start` .* lost its date"),
        (HEADER + 'a,2026-03-14 10:00,1,1,"open\n' + BODY, "line 2: a quote opens here"),
        (CLEAN + "start,id,latency_ms,model,prompt_tokens\n", "line 4: a header with other columns"),
        (HEADER, "no whole row"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (CLEAN.encode() + BODY.encode("cp1252"), "not utf-8 text throughout; save it as UTF-8"),
    ],
    ids=range(10),
)
def test_what_a_table_does_not_settle_is_refused(tmp_path, content, cause):
    with pytest.raises(LaggardError, match=cause):
        read_log(tmp_path, content)


@pytest.mark.parametrize(
    ("last", "why"),
    [
        ("m,12", "the file ends within its last value"),
        ("m", "it has fewer cells than the table's 2"),
        ("m,12,5\n", "it has more cells than the table's 2"),
        ("Total,370.5\n", "it is a row of totals"),
    ],
)
def test_a_row_that_is_not_a_whole_request_is_counted_and_left_out(tmp_path, last, why):
    rows, file = read_log(tmp_path, "model,latency_ms\n" + "m,123.5\n" * 3 + last)
    assert (figures(rows), file.first_skipped) == ([123.5] * 3, {why: "line 5"})


def test_one_row_anywhere_settles_a_columns_dates_and_decimal_mark(tmp_path):
    usual = "03/04/2026 10:00:01;1,234\n" * 1500
    rows, _ = read_log(tmp_path, f"start;latency_s\n{usual}03/04/2026 10:00:01;1,234\n13/04/2026 10:00:01;0,5\n{usual}")
    assert rows[0].start_ns == datetime(2026, 4, 3, 10, 0, 1, tzinfo=UTC).timestamp() * 10**9
    assert figures(rows[:1]) == [1234]


@given(
    st.datetimes(datetime(2002, 1, 1), datetime(2098, 1, 1)),  # noqa: DTZ001
    st.integers(-48, 56),
    st.sampled_from(
        [
            *("%Y-%m-%dT%H:%M:%S.%f%z", "%d/%b/%Y:%H:%M:%S.%f %z", "%a, %d %b %Y %H:%M:%S.%f %z"),
            *("%B %d, %Y %I:%M:%S.%f %p %z", "%d.%m.%Y %H:%M:%S,%f %z", "%a %b %d %H:%M:%S.%f %z %Y"),
        ]
    ),
)
def test_any_moment_is_read_back_from_each_spelling(moment, quarters, spelling):
    moment = moment.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    microseconds = (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
    assert Dates(ZoneInfo("Asia/Tokyo"))(moment.strftime(spelling)) == microseconds * 1000


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-04-03 12:00:00 +0200 CEST", "Fri Apr 03 2026 12:00:00 GMT+0200 (Central European Summer Time)"),
        *("2026-04-03 11:00 CET+1", "2026-04-03T12:00+02:00[Europe/Paris]", "Apr 3, 2026 @ 10:00:00.000"),
        *("2026. 4. 3. 10:00", "2026年4月3日 10:00", "10:00 03/04/2026", "2026-04-03_10:00 PST"),
        *("April 3, 2026 10:00 a.m. EST", "2026-04-03 1:00 p.m. +03:00", "03/04/2026 10:00:00 a.m."),
    ],
)
def test_zones_and_orders_that_dateutil_alone_would_misread(cell):
    assert Dates(UTC, "dmy")(cell) == datetime(2026, 4, 3, 10, tzinfo=UTC).timestamp() * 10**9


@pytest.mark.parametrize(
    "cell",
    ["120314", "[12, 13, 14]", "5 hours", "1.2.3", "Mar 2026", "Mar 14 10:00", "04/13/2026", "2026-04-03_10-05"],
)
def test_a_date_is_never_completed_or_turned_round_by_a_guess(cell):
    with pytest.raises(ValueError):
        Dates(UTC, "dmy")(cell)


def test_the_hour_that_comes_twice_is_read_in_order(tmp_path):
    text = "start,end\n2026-11-01 01:59:58.1,2026-11-01 01:59:59.1\n2026-11-01 01:59:59.5,2026-11-01 01:00:01.5\n"
    rows, file = read_log(tmp_path, text, ZoneInfo("America/New_York"))
    assert figures(rows) == [1000, 2000]
    assert rows[0].start_ns // 10**9 == datetime(2026, 11, 1, 5, 59, 58, tzinfo=UTC).timestamp()
    assert not any("--time-zone" in note for note in file.notes)


@pytest.mark.parametrize("cell", ["62.5", "62500 ms", "1m2.5s", "0:01:02.5", "PT62.5S", "6.25e7µs", "62,500 ms"])
def test_a_length_of_time_may_bring_its_own_unit(cell):
    assert duration_reader(with_point, "s")(cell) == 62_500_000_000


CELLS = st.sampled_from(
    [
        *("", "nan", "-1", "0", "1.5", "1,234", "1e400", "9" * 400, "²", "[", "[1, 2]", '"', "ok", "1 s", "45000.5"),
        *("1777515794.5", "03/04/2026", "2026-13-45 25:61", "0001-01-01T00:00+23:59", "10:00:01"),
    ]
)
NAMES = st.sampled_from(
    [
        *("start", "end", "time", "latency", "latency_ms", "ttft_s", "first_token", "itls_ms", "chunk_times"),
        *("status", "queue_s", "decode_s", "output_tokens", "power.draw", "index", "clocks_event_reasons.active"),
    ]
)


@given(st.lists(NAMES, min_size=3, max_size=3), st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=4))
def test_any_table_is_read_or_refused(tmp_path_factory, names, rows):
    with suppress(LaggardError):
        read, _ = read_log(tmp_path_factory.mktemp("any"), "\n".join(map(";".join, [names, *rows])))
        assert all(0 <= ms <= 86_400_000 for ms in filter(None, figures(read)))
