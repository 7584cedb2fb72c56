"""How a process ended: the values of `Process.ended`."""

import signal

STOPPED = "stopped"  # It exited in good order, or was told to stop.
CRASHED = "crashed"  # It was killed, aborted, or failed.
GONE = "gone"  # It said nothing and its exit status is unknown, so an unhandled SIGTERM looks the same as a SIGKILL.
WORST_FIRST = (CRASHED, GONE, STOPPED)
ENGINE_EXITED = "engine exited"  # The finish reason of a request that was open then.

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def ending_of(status: int, asked_to_stop: bool = False) -> str:
    """`status` is the exit code, or minus the number of the signal that ended the process."""
    # A shell reports a signal as 128 plus its number.
    ended_by = -status if status < 0 else status - 128 if 128 < status < 128 + signal.NSIG else None
    if ended_by is not None:
        return STOPPED if ended_by in STOP_SIGNALS else CRASHED
    return STOPPED if status == 0 or asked_to_stop else CRASHED
