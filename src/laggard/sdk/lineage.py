"""Names this process and its ancestors, from which the agent tells which processes make one engine."""

import os
from pathlib import Path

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
