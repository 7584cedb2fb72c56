"""Which of a node's GPUs belong to the engines that this agent records."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from laggard.records.rows import GpuEvent

# The Xid that explains a crash may follow it, and Kubernetes waits up to 5 minutes to restart a container.
KEEP_S = 600
MAX_CLAIMS = 256
MAX_HELD_EVENTS = 256
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's PROC_PID_INIT_INO.


class _Claim(NamedTuple):
    since_ns: int
    until_s: float


class Claims:
    def __init__(self, monotonic_s: Callable[[], float] = time.monotonic) -> None:
        self._monotonic_s = monotonic_s
        self._claims: dict[str, _Claim] = {}
        self._held: deque[GpuEvent] = deque(maxlen=MAX_HELD_EVENTS)

    def __contains__(self, uuid: str) -> bool:
        """Safe from any thread."""
        claim = self._claims.get(uuid)
        return claim is not None and self._monotonic_s() < claim.until_s

    def uuids(self) -> set[str]:
        return {uuid for uuid in self._claims if uuid in self}

    def claim(self, uuid: str, since_ns: int) -> None:
        self._claims = {each: claim for each, claim in self._claims.items() if each in self}
        if earlier := self._claims.get(uuid):
            since_ns = min(since_ns, earlier.since_ns)
        if earlier or len(self._claims) < MAX_CLAIMS:
            self._claims[uuid] = _Claim(since_ns, self._monotonic_s() + KEEP_S)

    def own_events(self, events: Iterable[GpuEvent]) -> list[GpuEvent]:
        """The rest are held, since a rank names its GPU only once it has loaded the model."""
        waiting, own = [*self._held, *events], []
        self._held.clear()
        for event in waiting:
            if event.uuid in self and event.t_ns >= self._claims[event.uuid].since_ns:
                own.append(event)
            else:
                self._held.append(event)
        return own


def sees_host_pids(proc: Path) -> bool:
    """The driver may list processes by the host's pids, which elsewhere are the numbers of other processes."""
    try:
        return str((proc / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
    except OSError:
        return False


def granted_to(pid: int, proc: Path) -> list[str]:
    """The UUIDs in a process's environment, which only its own user can read.

    An index is no evidence: each container counts its GPUs from 0.
    """
    try:
        entries = (proc / str(pid) / "environ").read_bytes().split(b"\0")
    except OSError:
        return []
    for prefix in (b"CUDA_VISIBLE_DEVICES=", b"NVIDIA_VISIBLE_DEVICES="):  # The first narrows the second.
        listed = next((entry.removeprefix(prefix) for entry in entries if entry.startswith(prefix)), b"")
        names = [name.strip() for name in listed.decode(errors="replace").split(",")]
        if uuids := [name for name in names if name.startswith(("GPU-", "MIG-"))]:
            return uuids
    return []
