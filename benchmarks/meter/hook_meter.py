"""Inside a real engine: adds up the CPU time that its threads spend in Laggard's hooks.

Each hooked call is wrapped twice, outside Laggard's wrapper and inside it, and the time between the two counts.
The meter's own cost is what it reads in the mode `BYPASSED`, in which the outer wrapper calls the inner one directly.
It does not see what the hooks cost the engine afterwards, by taking room in the CPU's caches.
"""

import functools
import mmap
import os
import threading
from pathlib import Path
from time import thread_time_ns

from laggard.engines.common import asgi
from laggard.engines.common.hooks import Plugin
from laggard.engines.vllm.waiting import Waiting
from laggard.sdk import Step
from laggard.sdk.channel import Channel
from laggard.sdk.pauses import GcWatch, LoopWatch

FOLDER_ENV = "HOOK_METER"  # It holds the file `mode`, and each process's counts under its pid.
ON, BYPASSED, PLANTED = range(3)
HOOKS_NS, ENCODING_NS, SENDER_THREAD, STEPS, CHUNKS = range(5)
PLANTED_NS = 50_000
_ONCE_A_STEP = ("update_from_output", "run_batch")


def shared(path: Path) -> memoryview:
    """Numbers that several processes can see."""
    with path.open("a+b") as file:
        file.truncate(mmap.PAGESIZE)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


class _Thread(threading.local):
    entered_ns = 0  # While it is in Laggard's code.


_thread, _mode, _counts = _Thread(), [ON], [0] * 5


def _cross(into_laggard: bool) -> bool:
    """Returns the side that the thread was on."""
    entered_ns = _thread.entered_ns
    if into_laggard and not entered_ns:
        _thread.entered_ns = thread_time_ns()
    elif entered_ns and not into_laggard:
        now_ns, _thread.entered_ns = thread_time_ns(), 0
        _counts[HOOKS_NS] += now_ns - entered_ns
    return entered_ns > 0


def _metered(call, is_laggards: bool, bypass=None, counted: int | None = None):
    @functools.wraps(call)
    def metered(*args, **kwargs):
        chosen = bypass if bypass and _mode[0] == BYPASSED else call
        side = _cross(is_laggards)
        try:
            return chosen(*args, **kwargs)
        finally:
            if counted:
                _counts[counted] += 1
            _cross(side)

    return metered


def _metered_async(call, is_laggards: bool, bypass=None, counted: int | None = None):
    async def metered(*args, **kwargs):
        chosen = bypass if bypass and _mode[0] == BYPASSED else call
        side = _cross(is_laggards)
        try:
            return await chosen(*args, **kwargs)
        finally:
            if counted:
                _counts[counted] += 1
            _cross(side)

    return metered


def _around(owner, method: str, hook, metered=_metered) -> None:
    inner = metered(getattr(owner, method), False, counted=STEPS if method in _ONCE_A_STEP else None)
    setattr(owner, method, inner)
    hook()
    setattr(owner, method, metered(getattr(owner, method), True, bypass=inner))


def _metered_app(app_call, is_laggards: bool, bypass=None, counted: None = None):
    """The `receive` and `send` that an app is given lead back to the other side."""
    call = _metered_async(app_call, is_laggards, bypass)

    async def serve(app, scope, receive, send):
        send = _metered_async(send, not is_laggards, counted=CHUNKS if is_laggards else None)
        return await call(app, scope, _metered_async(receive, not is_laggards), send)

    return serve


def _wrap(wrap, plugin, owner, method, *args, **kwargs) -> None:
    _around(owner, method, lambda: wrap(plugin, owner, method, *args, **kwargs))


def _hook_app(hook, plugin, call_class, app_class) -> None:
    _around(app_class, "__call__", lambda: hook(plugin, call_class, app_class), _metered_app)


def _hook_body(hook, plugin, request_class) -> None:
    _around(request_class, "json", lambda: hook(plugin, request_class), _metered_async)


def _watched_peek(watch, waiting, peek):
    inner = _metered(peek, False)
    return _metered(watch(waiting, inner), True, bypass=inner)


def _callback(call, *args) -> None:
    """It goes on while the hooks are bypassed, but must not pass for the meter's own cost."""
    side = _cross(_mode[0] != BYPASSED)
    call(*args)
    _cross(side)


def _run_sender(run, channel) -> None:
    _counts[SENDER_THREAD] = threading.get_native_id()
    run(channel)


def _next_line(next_line, channel) -> bytes:
    began_ns = thread_time_ns()
    line = next_line(channel)
    _counts[ENCODING_NS] += thread_time_ns() - began_ns
    return line


def _end_step(end, step) -> None:
    if _mode[0] == PLANTED:
        until_ns = thread_time_ns() + PLANTED_NS
        while thread_time_ns() < until_ns:
            pass
    end(step)


def _open_files() -> None:
    global _mode, _counts
    folder = Path(os.environ[FOLDER_ENV])
    _mode, _counts = shared(folder / "mode"), shared(folder / str(os.getpid()))


def _replace(owner, name: str, new) -> None:
    """`new` is given the original first."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: new(original, *args, **kwargs))


def install() -> None:
    _open_files()
    os.register_at_fork(after_in_child=_open_files)
    _replace(Plugin, "wrap", _wrap)
    _replace(Plugin, "wrap_timed", _wrap)
    _replace(asgi, "_hook_app", _hook_app)
    _replace(asgi, "_hook_body", _hook_body)
    _replace(Waiting, "_watched_peek", _watched_peek)
    _replace(GcWatch, "_on_gc", _callback)
    _replace(LoopWatch, "_tick", _callback)
    _replace(Channel, "_run", _run_sender)
    _replace(Channel, "_next_line", _next_line)
    _replace(Step, "end", _end_step)
