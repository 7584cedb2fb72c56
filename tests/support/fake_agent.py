"""Stands where the agent would, and keeps the events that a recorder sends."""

import json
import socket
import tempfile
import threading
from pathlib import Path

import msgspec

from lab.process import eventually
from laggard.records import wire


class FakeAgent:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own paths can be too long for a socket.
        self.path = Path(self._folder.name, "agent.sock")
        self.events = []
        self.connections = []
        self._server = None

    def listen(self, reading=True):
        self._server = socket.create_server(str(self.path), family=socket.AF_UNIX)
        if reading:
            threading.Thread(target=self._accept, daemon=True).start()
        return self

    def of(self, kind, count=1):
        return eventually(lambda: len(found := [e for e in self.events if type(e) is kind]) >= count and found, 20)

    def reply(self, on, safe=0):
        eventually(lambda: self.connections)[-1].sendall(f"{json.dumps(wire.Reply(on, safe))}\n".encode())

    def close(self):
        if self._server:
            self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
        self._folder.cleanup()

    def _accept(self):
        while True:
            try:
                self.connections.append(self._server.accept()[0])
            except OSError:
                return
            threading.Thread(target=self._read, args=(self.connections[-1],), daemon=True).start()

    def _read(self, connection):
        with connection, connection.makefile("rb") as lines:
            try:
                for line in lines:
                    self.events += [msgspec.convert(fields, wire.EVENTS[kind]) for kind, fields in json.loads(line)]
            except ConnectionResetError:
                return
