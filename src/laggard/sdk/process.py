"""What a process can say of itself: who its ancestors are, and how it ends. It installs no signal handler."""

import os
import sys
from pathlib import Path

from laggard.records.endings import CRASHED, STOPPED

MAX_GENERATIONS = 32


def lineage() -> list[str]:
    """This process first. A pid is used again, and in every container, so a name also has its namespace and start."""
    names: list[str] = []
    pid = os.getpid()
    try:
        namespace = Path("/proc/self/ns/pid").stat().st_ino
        while pid and len(names) < MAX_GENERATIONS:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            names.append(f"{namespace}:{pid}:{int(fields[19])}")
            pid = int(fields[1])
    except (OSError, ValueError, IndexError):
        pass  # Another user's processes may be hidden.
    return names or [str(os.getpid()), str(os.getppid())]


def goodbye(at_exit: bool) -> str:
    """How the process is ending, or "" if it cannot tell."""
    multiprocessing = sys.modules.get("multiprocessing")
    if at_exit and multiprocessing and multiprocessing.parent_process():
        return ""  # It catches the exception that ends a child, and leaves no sign of it.
    error = getattr(sys, "last_value", None) if at_exit else sys.exc_info()[1]
    failed = error.code not in (None, 0) if isinstance(error, SystemExit) else isinstance(error, Exception)
    return CRASHED if failed else STOPPED
