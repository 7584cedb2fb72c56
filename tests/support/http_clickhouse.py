"""ClickHouse's HTTP interface in front of the embedded engine, since no modern server can be installed everywhere.

It carries the real HTTP client's queries, parameters, settings and inserts. It has no TLS or compression.
"""

import base64
import re
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb import session

LOGIN = "laggard:p@ss word"
_TRANSPORT = {"query", "database", "query_id", "wait_end_of_query", "client_protocol_version", "session_id"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, options = self._body(), dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        if self.headers.get("Authorization") != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            return self._answer(403, b"Code: 516. Authentication failed")
        try:
            self._answer(200, self._execute(options, body))
        except Exception as error:
            self._answer(500, str(error).encode())

    def _execute(self, options, body):
        engine = self.server.engine
        engine.query(f"USE `{options.get('database', 'default')}`")
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        sql = options.get("query") or body.decode()
        sql, output = re.fullmatch(r"(?s)(.*?)(?:\s+FORMAT (\w+))?\s*", sql).groups()
        if "query" not in options or not body:
            return engine.query(sql, output or "TabSeparated", params=parameters).bytes()
        settings = ", ".join(f"{name} = '{value}'" for name, value in options.items() if name not in _TRANSPORT)
        with tempfile.NamedTemporaryFile() as file:
            file.write(body)
            file.flush()
            engine.query(f"{sql} FROM INFILE '{file.name}' SETTINGS {settings} FORMAT {output}")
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
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.engine = session.Session(sys.argv[1])
    print(server.server_port, flush=True)
    server.serve_forever()
