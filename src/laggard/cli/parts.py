"""`laggard up`, and each part alone."""

import argparse
import contextlib
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

from laggard.cli.extras import require_for
from laggard.cli.parser import settings_of
from laggard.cli.sources import collector_of
from laggard.cli.supervisor import BUSY, READY, SUPERVISED_ENV, Supervisor, agent_listens
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.runtime.access import check_part
from laggard.runtime.client import client_for
from laggard.runtime.config.settings import Settings


def up(args: argparse.Namespace) -> int:
    settings, stop = settings_of(args), stop_on_signals()
    with Supervisor(settings) as supervisor:
        supervisor.start_all(stop)
        say(f"up. {supervisor.addresses()}")
        say(f"an engine with Laggard installed records when it has LAGGARD_SOCKET={settings.socket_path}")
        serve(supervisor, stop)
    return 0


def serve(supervisor: Supervisor, stop: threading.Event) -> None:
    while not stop.wait(0.2):
        supervisor.tend()


def on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    on_stop_signals(lambda *_: stop.set())
    return stop


def agent(args: argparse.Namespace) -> int:
    settings, stop = _prepare("agent", args), stop_on_signals()
    # A Secret may be mounted later, and the spool keeps the records until then.
    if settings.write_token_file and not os.access(settings.write_token_file, os.F_OK):
        say("warning: the file of --write-token-file does not exist; batches stay in the spool until it does")
    else:
        client_for(settings).check("write")
    from laggard.agent.service import run_agent

    run_agent(settings, stop, _ready)
    return 0


def collector(args: argparse.Namespace) -> int:
    settings, stop = _prepare("collector", args), stop_on_signals()
    from laggard.collector.service import run_collector

    if os.environ.get(SUPERVISED_ENV):  # `up` and `run` stand for the whole of Laggard.
        settings = dataclasses.replace(settings, evaluate=True)
    run_collector(settings, stop, _ready, _busy)
    return 0


def dashboard(args: argparse.Namespace) -> int:
    if (client := collector_of(args)) is None:
        from laggard.cli.dashboard_files import show_files

        return show_files(args)
    if args.slo:
        raise LaggardError("--slo is for files here; a collector has its own objectives, so give it to the collector")
    settings, stop = dataclasses.replace(_prepare("dashboard", args), collector=client.url), stop_on_signals()
    check_part("dashboard", settings)
    client.check("read")
    from laggard.dashboard.launch import run_dashboard

    run_dashboard(settings, stop, _ready)
    return 0


def proxy(args: argparse.Namespace) -> int:
    settings, stop = _prepare("proxy", args), stop_on_signals()
    check_part("proxy", settings)
    from laggard.proxy.service import Proxy

    server = Proxy(settings)
    _ready()
    with contextlib.nullcontext() if os.environ.get(SUPERVISED_ENV) else _own_agent_if_none(settings):
        server.run(stop)
    return 0


@contextlib.contextmanager
def _own_agent_if_none(settings: Settings) -> Iterator[None]:
    with Supervisor(settings) as supervisor:
        try:
            if not agent_listens(settings):
                supervisor.start("agent")
        except OSError as error:
            say(f"warning: the agent could not start, so nothing is recorded: {error}")
        done = threading.Event()
        tending = threading.Thread(target=serve, args=(supervisor, done))
        tending.start()
        try:
            yield
        finally:
            done.set()
            tending.join()


def _prepare(part: str, args: argparse.Namespace) -> Settings:
    settings = settings_of(args)
    require_for(part, settings)
    # Before NumPy loads, here or in a judge. Its threads spin, and the matrices are small.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"laggard: {part}: %(message)s"))
    logging.getLogger("laggard").addHandler(handler)
    logging.getLogger("laggard").setLevel(logging.WARNING if os.environ.get(SUPERVISED_ENV) else logging.INFO)
    # The driver logs each failure that it also raises.
    logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)
    if os.environ.get(SUPERVISED_ENV):
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # `run` blocks signals, and a child inherits that.
        if part not in ("agent", "proxy"):
            os.nice(5)  # They share the engine's host, and can wait. Samples and streams cannot.
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    return settings


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _busy(news: str) -> None:
    if os.environ.get(SUPERVISED_ENV):
        print(BUSY + news, flush=True)
    else:
        say(news)


def _ready() -> None:
    if os.environ.get(SUPERVISED_ENV):
        print(READY, flush=True)
