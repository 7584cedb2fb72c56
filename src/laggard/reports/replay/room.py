"""The load and the replicas with which the objectives hold, in words that a terminal and a page share."""

from laggard.records.answers.replays import Tuning
from laggard.runtime.units import several


def room_sentence(found: Tuning) -> str:
    if found["declined"]:
        return ""
    if not (found["max_load"] or found["replicas"] or found["would_meet"]):
        return "Nor did the replay meet them with less load or more replicas."
    said = [f"They hold up to {found['max_load']:g} times today's load."] if found["max_load"] else []
    if found["replicas"]:
        said.append(f"Today's load needs {several(found['replicas'], 'replica')}, and has {found['replicas_now']}.")
    return " ".join(said)
