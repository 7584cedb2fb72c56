"""What a process can say of its own end. No signal handler is installed, since that would change how it ends."""

import sys

from laggard.records.endings import CRASHED, STOPPED


def goodbye(at_exit: bool) -> str:
    """How the process is ending, or "" if it cannot tell."""
    multiprocessing = sys.modules.get("multiprocessing")
    if at_exit and multiprocessing and multiprocessing.parent_process():
        return ""  # It catches the exception that ends a child, and leaves no sign of it.
    error = getattr(sys, "last_value", None) if at_exit else sys.exc_info()[1]
    failed = error.code not in (None, 0) if isinstance(error, SystemExit) else isinstance(error, Exception)
    return CRASHED if failed else STOPPED
