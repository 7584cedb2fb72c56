"""The check's other processes: a sidecar in the agent's place, and a neighbour. Each ends when its input closes."""

import contextlib
import dataclasses
import json
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SOCKET, EVENTS, GPUS = "socket", "events.jsonl", "gpus.jsonl"
START_S = 120  # Importing torch can be slow.


@contextlib.contextmanager
def child(*args: object) -> Iterator[Callable[[object], object]]:
    """Starts one and waits until it is ready. Gives a function that asks it something."""
    command = [sys.executable, __file__, *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer() -> object:
            if not (select.select([process.stdout], [], [], START_S)[0] and (line := process.stdout.readline())):
                raise RuntimeError(f"the {args[0]} process did not answer")
            return json.loads(line)

        def ask(question: object) -> object:
            print(json.dumps(question), file=process.stdin, flush=True)
            return answer()

        try:
            answer()
            yield ask
        finally:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def sidecar(folder: str) -> None:
    """Keeps what one recorder sends. Told true, it starts the probes afresh and lists the GPUs' processes."""
    server = socket.create_server(str(Path(folder, SOCKET)), family=socket.AF_UNIX)

    def keep_events() -> None:
        with server.accept()[0] as connection, Path(folder, EVENTS).open("wb") as file:
            while data := connection.recv(1 << 18):
                file.write(data)

    reader = threading.Thread(target=keep_events, daemon=True)
    reader.start()
    print("null", flush=True)
    monitor, samples = None, []
    for line in sys.stdin:
        if monitor:
            monitor.stop()
            samples += monitor.drain()[0]
        monitor = _started_monitor() if json.loads(line) else None
        print(json.dumps([pid for each in monitor.latest() for pid in each.pids] if monitor else []), flush=True)
    samples += monitor.drain()[0] if monitor else []
    Path(folder, GPUS).write_text("".join(json.dumps(dataclasses.asdict(each)) + "\n" for each in samples))
    reader.join(5)


def _started_monitor():
    sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "src"))
    from laggard.agent.gpu_probes import GpuMonitor  # Only here, since a run on the CPU may lack nvidia-ml-py.

    monitor = GpuMonitor(host=socket.gethostname(), clock=time.time_ns)
    monitor.start()
    monitor.wait_until_read(30)
    return monitor


def neighbour(device: str) -> None:
    import torch

    size = 4096 if device == "cuda" else 256
    matrix, product = torch.randn(size, size, device=device), torch.zeros(size, size, device=device)
    torch.mm(matrix, matrix, out=product)
    print("null", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(8):
            torch.mm(matrix, matrix, out=product)
        if device == "cuda":
            torch.cuda.synchronize()


if __name__ == "__main__":
    {"sidecar": sidecar, "neighbour": neighbour}[sys.argv[1]](sys.argv[2])
