"""`laggard demo`."""

import argparse
import dataclasses
import tempfile
import time

from laggard.cli.explain import render_verdict
from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.parts import serve, stop_on_signals
from laggard.cli.report import render_report
from laggard.cli.supervisor import Supervisor
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.runtime.client import Client, client_for

ARRIVAL_WAIT_S = 60


def demo(args: argparse.Namespace) -> int:
    settings, stop = settings_of(args), stop_on_signals()
    for extra in ("agent", "collector"):
        require(extra)
    if settings.dashboard:
        require("dashboard")
    from laggard.cli.demo.player import play

    with tempfile.TemporaryDirectory(prefix="laggard-demo-") as scratch:
        # This machine's own GPUs have no part in the recording.
        settings = dataclasses.replace(settings, data=settings.data or scratch, gpu_hz=0, collector="")
        with Supervisor(settings) as supervisor:
            say("starting collector, agent and dashboard" if settings.dashboard else "starting collector and agent")
            supervisor.start_all(stop)
            client = client_for(settings)
            before = _stored(client)
            say("playing a recording of real vLLM through them")
            expected, deadline = before + play(settings.socket_path), time.monotonic() + ARRIVAL_WAIT_S
            while _stored(client) < expected and not stop.wait(0.2):
                if time.monotonic() > deadline:
                    raise LaggardError("the recording did not reach the store; see the warnings above")
            print(f"\n{render_report(client.get('report'))}\n")
            slowest = client.get("verdicts", slowest=1)["verdicts"][0]
            print(f"{render_verdict(slowest)}\n")
            if not args.exit:
                print(f"{supervisor.addresses()}  Ctrl-C stops it.")
                serve(supervisor, stop)
    return 0


def _stored(client: Client) -> int:
    return int(client.get("health")["tables"]["verdicts"]["rows"])
