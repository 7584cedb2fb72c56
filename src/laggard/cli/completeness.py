"""Finds out what a collector's answer would lack, and waits for sources that are behind."""

import argparse
import time
from collections.abc import Mapping
from typing import cast

from laggard.cli.terminal import Progress, say, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.completeness import Behind, Completeness, Lacking
from laggard.records.summary import TimeRange
from laggard.reports.lacking import who_is_behind
from laggard.runtime.client import Client
from laggard.runtime.units import parse_duration_ns

ASK_EVERY_S = 0.5
FIRST_HEARTBEAT_NS = 4 * 10**9  # An agent that has just started, or whose collector has, is unknown for so long.


def _ask(client: Client, **parameters: object) -> Completeness:
    return cast(Completeness, client.get("completeness", **parameters))


class Waiting:
    """All the ranges of one command share its `--wait`."""

    def __init__(self, args: argparse.Namespace) -> None:
        wait_ns = 0 if args.wait.strip() in ("0", "0s") else parse_duration_ns(args.wait)
        self._deadline_ns = time.monotonic_ns() + wait_ns
        self._asked_ns: dict[str, int] = {}  # By collector: when the command began, on its clock.

    def until_stored(self, client: Client, span: TimeRange, only: Mapping[str, str]) -> Lacking:
        """Waits for the requests that had ended when the command began. Returns what is still lacking then."""
        if client.url not in self._asked_ns:
            first = _ask(client, since="1s")
            self._asked_ns[client.url] = first["now_ns"]
            if not first["agents_heard"] and span.end_ns > first["now_ns"] - FIRST_HEARTBEAT_NS:
                time.sleep(max(0, min(FIRST_HEARTBEAT_NS, self._deadline_ns - time.monotonic_ns())) / 1e9)
        ended = span._replace(end_ns=min(span.end_ns, self._asked_ns[client.url]))
        with Progress() as progress:
            while behind := _ask(client, **ended._asdict(), **only)["behind"]:
                if time.monotonic_ns() >= self._deadline_ns:
                    break
                if behind[0]["behind_s"] > 10:
                    progress(f"waiting, since {who_is_behind(behind)}")
                time.sleep(ASK_EVERY_S)
        return {"behind": behind, "dropped_requests": _ask(client, **span._asdict())["dropped_requests"]}


def combined(lacks: list[Lacking]) -> Lacking:
    """Of several ranges, which may overlap."""
    behind = {(each["source"], each["name"], each["host"]): each for lack in lacks for each in lack["behind"]}
    return {
        "behind": sorted(behind.values(), key=lambda each: each["stored_until_ns"]),
        "dropped_requests": max((lack["dropped_requests"] for lack in lacks), default=0),
    }


def incomplete(behind: list[Behind], dropped_requests: int = 0) -> LaggardError:
    if behind:
        why = f"{who_is_behind(behind)}; try again later, give a longer --wait"
    else:
        why = f"the {dropped_requests:,} dropped requests could change the result; run the load again"
    return LaggardError(f"the data is incomplete: {why}, or accept it as it is with --allow-incomplete")


def tell_what_is_lacking(client: Client, parameters: Mapping[str, object], on_stdout: bool) -> None:
    """Before an answer that does not wait."""
    if not (said := _ask(client, **parameters)["summary"]):
        return
    if on_stdout:
        print("\n".join(wrapped(said)) + "\n")
    else:
        say(said)
