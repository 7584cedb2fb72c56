"""A small OpenAI-style server on loopback. Set `handler` to answer with any bytes instead."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass
from itertools import count

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(body, name=""):
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(body)}\n\n").encode()


def chat_event(delta, finish_reason=None, id="chatcmpl-1"):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return event({"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]})


def response(body, status=200, content_type="application/json", headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} X", f"Content-Type: {content_type}", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "\r\n"]).encode() + body


def read_head(file):
    lines = []
    while (line := file.readline()) not in (b"\r\n", b""):
        lines.append(line)
    return b"".join(lines) + line


def read_body(file, head):
    """The body as it was sent, and its payload."""
    if b"transfer-encoding: chunked" not in head.lower():
        size = head.lower().partition(b"\ncontent-length:")[2].partition(b"\r")[0]
        return (body := file.read(int(size or 0))), body
    raw = payload = b""
    while size := int((line := file.readline()).partition(b";")[0] or b"0", 16):
        data = file.read(size + 2)
        raw, payload = raw + line + data, payload + data[:size]
    return raw + line + read_head(file), payload


@dataclass
class Asked:
    head: bytes
    socket: socket.socket
    file: object
    raw_body: bytes | None = None
    body: bytes = b""

    def read(self):
        if self.raw_body is None:
            self.raw_body, self.body = read_body(self.file, self.head)
        return self.body

    def send(self, *pieces):
        for piece in pieces:
            self.socket.sendall(piece)

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)


class Upstream:
    """Answers a chat call with `max_tokens` tokens, the first after `ttft_s` and the rest `gap_s` apart."""

    def __init__(self, ttft_s=0.0, gap_s=0.0, tls=None, port=0):
        self.ttft_s, self.gap_s, self.handler, self._tls = ttft_s, gap_s, self.chat, tls
        self.requests, self.connections, self._ids = [], [], count(1)
        self._server = socket.create_server(("127.0.0.1", port))
        self.port = self._server.getsockname()[1]
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def replies(self, *pieces, close=False):
        def handler(asked):
            asked.read()
            asked.send(*pieces)
            if close:
                asked.close()

        self.handler = handler

    def chat(self, asked):
        body, id = json.loads(asked.read() or "{}"), f"chatcmpl-{next(self._ids)}"
        tokens = body.get("max_tokens", 3)
        whole = {"id": id, "model": "m", "usage": {"prompt_tokens": 7, "completion_tokens": tokens}}
        if not body.get("stream"):
            time.sleep(self.ttft_s + tokens * self.gap_s)
            message = {"role": "assistant", "content": "a" * tokens}
            asked.send(response({**whole, "choices": [{"index": 0, "message": message, "finish_reason": "length"}]}))
            return
        asked.send(STREAM_HEAD + chunk(chat_event({"role": "assistant", "content": ""}, id=id)))
        for number in range(1, tokens + 1):
            time.sleep(self.ttft_s if number == 1 else self.gap_s)
            asked.send(chunk(chat_event({"content": "a"}, "length" if number == tokens else None, id)))
        usage = chunk(event({**whole, "choices": []})) * bool(body.get("stream_options", {}).get("include_usage"))
        asked.send(usage + chunk(DONE) + LAST_CHUNK)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._server, *self.connections):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._server.accept()[0],), daemon=True).start()

    def _serve(self, connection):
        with contextlib.suppress(OSError), connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
            self.connections.append(connection)
            with connection, connection.makefile("rb") as file:
                while head := read_head(file):
                    self.requests.append(asked := Asked(head, connection, file))
                    self.handler(asked)
