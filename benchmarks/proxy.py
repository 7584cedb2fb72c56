"""What the proxy adds to a chunk's way, and its CPU, beside nginx and no proxy. Also the error of its TTFT."""

import asyncio
import multiprocessing
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import psutil
import uvloop

from benchmarks.figures import against, spread
from lab.process import LAGGARD, clean_environment, eventually, free_port
from laggard.records import wire
from tests.support.fake_agent import FakeAgent
from tests.support.upstream import DONE, LAST_CHUNK, STREAM_HEAD, Upstream, chat_event, chunk

STREAMS, CHUNKS_PER_S, ROUNDS, TTFT_CALLS = (64, 512), 50, 3, 100
STAMPED = chunk(chat_event({"content": "@" + "0" * 19}))
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{ worker_connections 4096; }}
http {{ access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
scgi_temp_path t; server {{ listen 127.0.0.1:{port};
location / {{ proxy_pass http://127.0.0.1:{source}; proxy_http_version 1.1; proxy_buffering off; }} }} }}"""


def run_source(listener: socket.socket, seconds: float) -> None:
    """Each chunk carries the time at which it was sent."""

    async def stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"{}")
        writer.transport.set_write_buffer_limits(0)  # Or uvloop would put each write off.
        writer.write(STREAM_HEAD.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
        for _ in range(round(seconds * CHUNKS_PER_S)):
            await asyncio.sleep(1 / CHUNKS_PER_S)
            writer.write(STAMPED.replace(b"0" * 19, b"%019d" % time.monotonic_ns()))
        writer.write(chunk(DONE) + LAST_CHUNK)
        writer.close()

    async def serve() -> None:
        await (await asyncio.start_server(stream, sock=listener)).serve_forever()

    uvloop.run(serve())


async def delays_ns(port: int, streams: int) -> list[int]:
    delays: list[int] = []

    async def read(number: int) -> None:
        await asyncio.sleep(number / streams / CHUNKS_PER_S * 5)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}"
        )
        while data := await reader.read(1 << 16):
            now_ns = time.monotonic_ns()
            delays.extend(now_ns - int(sent) for sent in re.findall(rb"@(\d{19})", data))
        writer.close()

    await asyncio.gather(*map(read, range(streams)))
    return delays


@contextmanager
def listening(command: list[str], port: int) -> Iterator[psutil.Process]:
    with psutil.Popen(command, env=clean_environment(), stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: any(each.laddr.port == port for each in process.net_connections()))
            yield process
        finally:
            process.terminate()


def proxy_command(upstream: str, port: int, agent_socket: Path) -> list[str]:
    return [*LAGGARD, "proxy", "--upstream", upstream, "--proxy-port", str(port), "--socket", str(agent_socket)]


def cpu_ns(process: psutil.Process) -> int:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))


def measure(port: int, process: psutil.Process | None, streams: int) -> tuple[float, float, float]:
    """P50 and P99 of a chunk's way in ms, and chunks per CPU second."""
    before_ns = cpu_ns(process) if process else 0
    delays = uvloop.run(delays_ns(port, streams))
    rate = len(delays) / (cpu_ns(process) - before_ns) * 1e9 if process else 0
    levels = statistics.quantiles(delays, n=100, method="inclusive")
    return levels[49] / 1e6, levels[98] / 1e6, rate


def compare(folder: Path, seconds: float) -> None:
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        source_port, nginx_port, proxy_port = listener.getsockname()[1], free_port(), free_port()
        source = multiprocessing.get_context("fork").Process(target=run_source, args=(listener, seconds))
        source.start()
        stack.callback(source.kill)
        sink_command = [sys.executable, "-m", "benchmarks.sink", folder / "sink"]
        sink = stack.enter_context(subprocess.Popen(sink_command, stdout=subprocess.PIPE))
        stack.callback(sink.kill)
        sink.stdout.readline()
        (folder / "nginx.conf").write_text(NGINX.format(port=nginx_port, source=source_port))
        nginx = [shutil.which("nginx") or "/usr/sbin/nginx", "-p", str(folder), "-c", "nginx.conf"]
        proxy = proxy_command(f"http://127.0.0.1:{source_port}", proxy_port, folder / "sink")
        ways = {
            "direct": (source_port, None),
            "nginx": (nginx_port, stack.enter_context(listening(nginx, nginx_port))),
            "laggard": (proxy_port, stack.enter_context(listening(proxy, proxy_port))),
        }
        for streams in STREAMS:
            rounds = [{name: measure(*way, streams) for name, way in ways.items()} for _ in range(ROUNDS)]
            show(streams, rounds)


def show(streams: int, rounds: list[dict[str, tuple[float, float, float]]]) -> None:
    print(f"{streams} streams of {CHUNKS_PER_S} chunks/s: median (range) of {ROUNDS} rounds")
    added_ms = {}
    for name in ("nginx", "laggard"):
        p50, p99 = ([each[name][n] - each["direct"][n] for each in rounds] for n in range(2))
        rates, added_ms[name] = [each[name][2] for each in rounds], statistics.median(p50)
        print(f"  {name:8}adds {spread(p50, '.2f')} ms to P50 and {spread(p99, '.2f')} to P99; ", end="")
        print(f"{spread(rates, ',.0f')} chunks per CPU second")
    shares = [each["laggard"][2] / each["nginx"][2] for each in rounds]
    print(f"  {against(added_ms['laggard'] <= 2 * added_ms['nginx'], 'added P50 within 2 times')}")
    print(f"  {spread(shares, '.2f')} of nginx's rate; {against(statistics.median(shares) >= 0.6, 'at least 0.6')}")


def ttft_error() -> None:
    agent, port, called_ms, sent_ms, sent_ns = FakeAgent().listen(), free_port(), {}, {}, []
    with Upstream(ttft_s=0.02, gap_s=0.005) as upstream, listening(proxy_command(upstream.url, port, agent.path), port):
        http = openai.DefaultHttpxClient(event_hooks={"request": [lambda _: sent_ns.append(time.monotonic_ns())]})
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http)
        for _ in range(TTFT_CALLS):
            called_ns = time.monotonic_ns()
            for each in client.chat.completions.create(model="m", messages=[], stream=True):
                if each.id not in called_ms and each.choices[0].delta.content:
                    now_ns = time.monotonic_ns()
                    called_ms[each.id], sent_ms[each.id] = (now_ns - called_ns) / 1e6, (now_ns - sent_ns[-1]) / 1e6
        calls = [ended.opened for ended in agent.of(wire.Ended, TTFT_CALLS)]
        first_ns = {chunks.key: chunks.chunk_ns[0] for chunks in agent.of(wire.Chunks) if not chunks.offset}
    agent.close()
    called, sent = (
        statistics.median(own_ms[call.id] - (first_ns[call.key] - call.start_ns) / 1e6 for call in calls)
        for own_ms in (called_ms, sent_ms)
    )
    print(f"The openai client's median TTFT is {called:.2f} ms above the proxy's, or {sent:.2f} ms from its HTTP send")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 2)
    ttft_error()
