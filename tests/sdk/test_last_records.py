import socket
import threading
import time

from lab.process import eventually
from laggard.sdk import Recorder


def test_a_closing_recorder_waits_for_room_in_the_socket(tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.sdk.channel.LAST_TRIES", 10**4)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "s"))
        server.listen()
        recorder = Recorder(socket=tmp_path / "s")
        for number in range(3000):
            recorder.request(f"{number:0200}").end()
        eventually(lambda: recorder._channel._unsent)
        threading.Thread(target=recorder.close).start()
        time.sleep(0.1)  # So that its last flush finds the socket full.
        with server.accept()[0] as peer, peer.makefile("rb") as lines:
            assert lines.read().count(b'["end",') == 3000
