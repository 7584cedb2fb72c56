"""Which of a node's GPUs belong to the engines that this agent records."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from cachetools import TTLCache

from laggard.records.groups import grouped
from laggard.records.rows import GpuEvent

# The Xid that explains a crash may follow it, and Kubernetes waits up to 5 minutes to restart a container.
KEEP_S = 600
MAX_CLAIMS = 256
MAX_HELD_EVENTS = 256
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's PROC_PID_INIT_INO.


class Claims:
    def __init__(self, monotonic_s: Callable[[], float] = time.monotonic) -> None:
        # By UUID. Other threads may only ask whether one is in it.
        self.since_ns: TTLCache[str, int] = TTLCache(MAX_CLAIMS, KEEP_S, monotonic_s)
        self._held: deque[GpuEvent] = deque(maxlen=MAX_HELD_EVENTS)

    def claim(self, uuid: str, since_ns: int) -> None:
        self.since_ns[uuid] = min(since_ns, self.since_ns.get(uuid, since_ns))

    def own_events(self, events: Iterable[GpuEvent]) -> list[GpuEvent]:
        """The rest are held, since a rank names its GPU only once it has loaded the model."""
        is_own = grouped([*self._held, *events], lambda event: event.t_ns >= self.since_ns.get(event.uuid, math.inf))
        self._held = deque(is_own.get(False, []), MAX_HELD_EVENTS)
        return is_own.get(True, [])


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
