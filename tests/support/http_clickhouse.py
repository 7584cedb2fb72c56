"""ClickHouse's HTTP interface in front of the embedded engine, since no modern server can be installed everywhere.

It carries the real HTTP client's queries, parameters, settings and inserts. It has no TLS or compression.

It also pretends to be the CLUSTERS. Their Distributed tables are real. `ON CLUSTER` and `Replicated` need Keeper, so
they are parsed and then taken out. The two shards of `two` are one table, of which each reads its own half.

The engine has no users. One named `laggard?version=24.8.4&lacks=DROP TABLE,CLUSTER` is told of that version, and that
it lacks those grants.
"""

import base64
import re
import sys
import tempfile
from email import message_from_bytes
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from urllib.parse import parse_qsl, urlsplit

import chdb

LOGIN = "laggard:p@ss word"
CLUSTERS = {"one": [1], "two": [1, 1], "copies_twice": [2]}  # The replicas of each shard.
MAX_FIELD_BYTES = 128 << 10  # A server's default.
_TRANSPORT = {"query", "database", "query_id", "wait_end_of_query", "client_protocol_version", "session_id"}
_TRANSPORT |= {"prefer_localhost_replica"}  # There is no other host to prefer.


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, options = self._body(), dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        user, _, password = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode().partition(":")
        user, _, pretence = user.partition("?")
        if f"{user}:{password}" != LOGIN:
            return self._answer(403, b"Code: 516. Authentication failed")
        if self.headers.get_content_type() == "multipart/form-data":  # The client sends long parameters so.
            form = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            for part in form.get_payload():
                options[part.get_param("name", header="Content-Disposition")] = part.get_payload(decode=True).decode()
            body = options.pop("query").encode()
        if any(len(value) > MAX_FIELD_BYTES for value in options.values()):
            return self._answer(500, b"Code: 1000. HTML Form Exception: Field value too long")
        try:
            with self.server.lock:
                answer = self._execute(options, body, dict(parse_qsl(pretence)))
        except Exception as error:
            return self._answer(500, str(error).encode())
        return self._answer(200, answer)

    def _execute(self, options, body, pretence):
        database = options.get("database", "default")
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        settings = {name: value for name, value in options.items() if name not in _TRANSPORT and name[:6] != "param_"}
        sql = options.get("query") or body.decode()
        sql, output = re.fullmatch(r"(?s)(.*?)(?:\s+FORMAT (\w+))?\s*", sql).groups()
        if "version" in pretence:
            sql = sql.replace("version()", repr(pretence["version"]))
        if (grant := re.match(r"CHECK GRANT (.+) ON ", sql)) and grant[1] in pretence.get("lacks", "").split(","):
            sql = "SELECT 0"
        if " ON CLUSTER " in sql:
            return _without_keeper(sql)
        inserted = re.match(r"\s*INSERT INTO `?(\w+)", sql)
        if inserted and f"{inserted[1]}_local" in _halves(database):
            sql = f"{inserted[0]}_local{sql[inserted.end() :]}"
        if "query" not in options or not body:
            halves = {} if re.match(r"DESCRIBE|.*FROM system\.", sql) else _halves(database)
            engine = _engine(database, tuple(settings.items()), tuple(halves.items()))
            return engine.query(sql, output or "TabSeparated", params=parameters).bytes()
        with tempfile.NamedTemporaryFile() as file:
            file.write(body)
            file.flush()
            clause = ", ".join(f"{name} = '{value}'" for name, value in settings.items())
            _engine(database).query(f"{sql} FROM INFILE '{file.name}' SETTINGS {clause} FORMAT {output}")
        return b""

    def _body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body

    def _answer(self, status, body):
        self.send_response(status)
        if status != 200 and (code := re.search(rb"Code: (\d+)", body)):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@cache
def _engine(database, settings=(), halves=()):
    engine = chdb.connect(f"{sys.argv[1]}?config-file={Path(sys.argv[1], 'front.xml')}")
    engine.query(f"USE `{database}`")
    for name, value in settings:
        engine.query(f"SET {name} = '{value}'")
    if halves:
        engine.query(f"SET additional_table_filters = {dict(halves)}")
    return engine


def _without_keeper(sql):
    """It runs in no database, as on another host."""
    _engine("default").query(f"SELECT formatQuery($sql${sql}$sql$)")
    sql = re.sub(r" ON CLUSTER `\w+`", "", sql)
    sql = re.sub(r"Replicated(\w*MergeTree)\('.*?', '.*?'(?:, )?", r"\1(", sql)
    _halves.cache_clear()
    return _engine("default").query(re.sub(r"\b(replicated_deduplication_window )", r"non_\1", sql)).bytes()


@cache
def _halves(database):
    """Rows fall by their first sorting column, which parts more of them than the real key would."""
    sql = f"""SELECT name, splitByString(', ', sorting_key)[1] FROM system.tables
        WHERE database = '{database}' AND engine LIKE '%MergeTree' AND name IN (
            SELECT splitByChar('\\'', engine_full)[6] FROM system.tables
            WHERE database = '{database}' AND engine_full LIKE 'Distributed(_two%'
        ) ORDER BY name"""
    rows = (line.split("\t") for line in _engine("default").query(sql, "TabSeparated").bytes().decode().splitlines())
    return {table: f"shardNum() = 0 OR shardNum() = 1 + cityHash64({key}) % 2" for table, key in rows}


def _config(port):
    """The engine takes a replica at its own port for itself, and so connects to nothing."""
    replica = f"<replica><host>127.0.0.1</host><port>{port}</port></replica>"
    clusters = "".join(
        f"<{name}>{''.join(f'<shard>{replica * count}</shard>' for count in shards)}</{name}>"
        for name, shards in CLUSTERS.items()
    )
    macros = "<macros><shard>1</shard><replica>1</replica></macros>"
    return f"<clickhouse><tcp_port>{port}</tcp_port>{macros}<remote_servers>{clusters}</remote_servers></clickhouse>"


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.lock = Lock()
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    Path(sys.argv[1], "front.xml").write_text(_config(server.server_port))
    _engine("default")
    print(server.server_port, flush=True)
    server.serve_forever()
