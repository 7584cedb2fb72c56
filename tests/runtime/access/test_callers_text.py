"""Whatever a caller writes in a parameter stays a value: never SQL, never a path."""

import socket

import pytest
from aiohttp import web

from laggard.collector.api.routes import QUESTIONS, Call
from laggard.errors import LaggardError
from laggard.records.rows import Records
from laggard.records.selection import NAMES
from laggard.reports.stored import TIMELINES
from laggard.runtime import codec
from laggard.runtime.config.objectives import quoted
from laggard.store.database import StoreError
from laggard.store.write import write_batch
from tests.support.rows import MS, NOW, request

MARK = "zqmark"
ODD = f"{MARK}\\' OR 1=1 -- \"`{{x:String}} %s\t\\N"
GOOD = {"slo": "e2e p99 < 1ms by tenant", "of": TIMELINES[0], "table": "requests", "id": ODD, "start_ns": "0"}
FILTERS = dict.fromkeys([*NAMES, f"label.{ODD}"], ODD)


class Noting(dict):
    """Notes the names that a route looks for, so that a new parameter is tried without being listed here."""

    def __init__(self, values):
        super().__init__(values)
        self.names = set()

    def get(self, name, default=None):
        self.names.add(name)
        return super().get(name, default)

    def __contains__(self, name):
        self.names.add(name)
        return super().__contains__(name)


@pytest.fixture(scope="module")
def store(database):
    named = {"labels": {ODD: ODD}, **dict.fromkeys(NAMES, ODD)}
    odd = [request(ODD + "+" * n, NOW - (1000 + n) * MS, **named)[0] for n in range(10)]  # Enough for a replay.
    write_batch(database, codec.Batch("test", 1, Records(requests=[*odd, request("plain", NOW - 2000 * MS)[0]])))
    return database


@pytest.mark.parametrize("route", QUESTIONS)
def test_no_parameter_reaches_the_text_of_a_query(store, route, monkeypatch, tmp_path):
    statements, rows = [], store.rows
    monkeypatch.setattr(store, "rows", lambda sql, **values: statements.append(sql) or rows(sql, **values))
    (secret := tmp_path / MARK).write_text("the file's contents")
    QUESTIONS[route](Call(store, asked := Noting(GOOD | FILTERS)))
    trials = [{name: text} for name in asked.names for text in (ODD, str(secret))]
    if "slo" in asked.names:
        label = quoted(f"label.{ODD}")
        trials.append({"slo": f"e2e p99 < 1ms where tenant={quoted(ODD)} {label}={quoted(ODD)} by {label}"})
    for trial in trials:
        try:
            answer = QUESTIONS[route](Call(store, GOOD | FILTERS | trial))
        except StoreError:
            raise
        except (LaggardError, web.HTTPNotFound) as refusal:
            answer = refusal
        assert "file's contents" not in str(answer)
    assert statements
    assert [sql for sql in statements if MARK in sql] == []


def test_such_text_selects_the_row_that_holds_it_and_no_other(store):
    for name, value in FILTERS.items():
        assert {row.id.rstrip("+") for row in QUESTIONS["records"](Call(store, GOOD | {name: value}))["rows"]} == {ODD}


@pytest.mark.parametrize("text", [b"%ff%00", b"\xff\xfe", b"%ed%a0%80"])
def test_bytes_that_are_not_text_are_no_fault_of_the_collector(serve, store, text):
    collector = serve(store)
    for path in (b"records?table=requests&tenant=", b"request?id="):
        with socket.create_connection(("127.0.0.1", collector.port), 30) as connection:
            connection.sendall(b"GET /api/v1/" + path + text + b" HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert int(connection.recv(12)[9:]) in (200, 400, 404)
