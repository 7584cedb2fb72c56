"""Learns how each process ended whose connection has closed. It does so only once the process is really gone.

The evidence is the exit status, from the kernel or from `laggard run`, and the recorder's own goodbye.
"""

import contextlib
import fcntl
import os
import select
import struct
import weakref
from dataclasses import dataclass
from pathlib import Path

from cachetools import FIFOCache

from laggard.agent.host import stat_fields
from laggard.agent.source import Source
from laggard.records import wire
from laggard.records.endings import CRASHED, GONE, STOPPED, ending_of

EVIDENCE_WAIT_NS = 2 * 10**9  # For `run` to tell the exit status, or for a hidden process to connect again.
EXIT_WAIT_NS = 120 * 10**9  # A process that lives this long after closing its recorder is no longer watched.
MAX_CLOSED = 256
# From linux/pidfd.h. The mask is the first field of `struct pidfd_info`, and the wait status its last.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")
_STAT_EXIT_CODE = 49  # Among the fields that follow the name in /proc/PID/stat.


class ProcessHandle:
    """Refers to one process, even after its pid has gone to another."""

    def __init__(self, pid: int) -> None:
        """Raises OSError if the process cannot be seen."""
        self._pid, self._pidfd = pid, os.pidfd_open(pid)
        weakref.finalize(self, os.close, self._pidfd)

    def has_exited(self) -> bool:
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        return bool(poll.poll(0))

    def exit_status(self) -> int | None:
        """Linux tells it until the parent has collected it, and since version 6.15 afterwards too."""
        # The zombie is read first, so that a parent that collects it in between hides nothing.
        stat = stat_fields(Path(f"/proc/{self._pid}/stat"))
        of_zombie = int(stat[_STAT_EXIT_CODE]) if len(stat) > _STAT_EXIT_CODE and stat[0] == "Z" else 0
        info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
            mask, wait_status = _PIDFD_INFO.unpack(info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(wait_status)
        # Another user's zombie always shows 0.
        return os.waitstatus_to_exitcode(of_zombie) if of_zombie else None


@dataclass(eq=False)
class _Closed:
    source: Source
    handle: ProcessHandle | None  # None: it is hidden from the agent, or had exited before the agent saw it.
    closed_ns: int
    exited_ns: int | None = None


class Endings:
    def __init__(self) -> None:
        self._handles: dict[Source, ProcessHandle] = {}
        self._closed: list[_Closed] = []
        self._run_exits: FIFOCache[str, wire.Exited] = FIFOCache(MAX_CLOSED)

    def connected(self, source: Source) -> None:
        """Call it at a process's first hello."""
        process = source.process
        self._closed = [each for each in self._closed if not _is_same_process(each.source, source)]
        if process.pid and not process.recording:
            with contextlib.suppress(OSError, AttributeError):
                self._handles[source] = ProcessHandle(process.pid)

    def closed(self, source: Source, now_ns: int) -> None:
        if not source.process.recording:
            self._closed.append(_Closed(source, self._handles.pop(source, None), now_ns))
        del self._closed[:-MAX_CLOSED]

    def run_exited(self, event: wire.Exited) -> None:
        """It may be read before the end of the engine's own connections."""
        self._run_exits[event.run] = event

    def take_ended(self, now_ns: int, last: bool = False) -> dict[Source, str]:
        """Each process is given once. The `last` call waits for no more evidence."""
        ended = {}
        for each in list(self._closed):
            if each.handle and not each.handle.has_exited():
                if now_ns - each.closed_ns > EXIT_WAIT_NS:
                    self._closed.remove(each)
                continue
            each.exited_ns = now_ns if each.exited_ns is None else each.exited_ns
            run_exit = self._run_exits.get(each.source.origin.run)
            awaits_evidence = run_exit is None and (each.source.origin.run or each.handle is None)
            if last or not awaits_evidence or now_ns - each.exited_ns >= EVIDENCE_WAIT_NS:
                ended[each.source] = _ending(each, run_exit)
                self._closed.remove(each)
        return ended

    def close(self) -> None:
        self._closed, self._handles = [], {}


def _is_same_process(one: Source, other: Source) -> bool:
    """The pid is None for every process that is hidden from the agent."""
    same_pid = one.process.pid == other.process.pid and one.origin.lineage[:1] == other.origin.lineage[:1]
    return same_pid and one.process.process == other.process.process


def _ending(closed: _Closed, run_exit: wire.Exited | None) -> str:
    status = closed.handle.exit_status() if closed.handle else None
    if run_exit and run_exit.asked_to_stop:
        # An engine that is told to stop may end its own workers in any way.
        return ending_of(run_exit.status, asked_to_stop=True)
    # That the command as a whole succeeded says nothing of one of its workers.
    if run_exit and status is None and (run_exit.status or run_exit.pid == closed.source.process.pid):
        status = run_exit.status
    if status:
        return ending_of(status)
    # vLLM's API server exits with status 0 after its core has died.
    if closed.source.goodbye in (STOPPED, CRASHED):
        return closed.source.goodbye
    return STOPPED if status == 0 else GONE
