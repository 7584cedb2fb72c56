"""Times work on a GPU without waiting for it."""

import threading
from collections import deque
from typing import Any

MAX_PENDING = 64


class CudaTimer:
    """Brackets work with CUDA events, and reads them at some later call once the GPU has passed them.

    Any CUDA call during a graph capture, from this thread or another, can break the capture. So only the first
    thread to call touches events, and only while it is not capturing. Otherwise the time is None.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda  # The `torch.cuda` module, which is never imported here.
        self._thread: int | None = None
        self._start: Any = None
        self._spare: list[Any] = []
        self._pending: deque[tuple[Any, Any, Any]] = deque()

    def begin(self) -> None:
        self._start = self._recorded() if len(self._pending) < MAX_PENDING and self._may_touch() else None

    def end(self, tag: Any) -> None:
        start, self._start = self._start, None
        end = self._recorded() if start is not None and self._may_touch() else None
        self._pending.append((tag, start, end))

    def collect(self) -> list[tuple[Any, int | None]]:
        """The tags whose work is done, in order, each with its nanoseconds on the GPU."""
        done: list[tuple[Any, int | None]] = []
        may_touch = bool(self._pending) and self._may_touch()
        while self._pending:
            tag, start, end = self._pending[0]
            ready = end is not None and may_touch and end.query()
            # A GPU that never gets there must not make this grow.
            if end is not None and not ready and len(self._pending) <= MAX_PENDING:
                break
            self._pending.popleft()
            done.append((tag, round(start.elapsed_time(end) * 1e6) if ready else None))
            if ready:
                self._spare += (start, end)
        return done

    def _may_touch(self) -> bool:
        if self._thread is None:
            self._thread = threading.get_ident()
        return self._thread == threading.get_ident() and not self._cuda.is_current_stream_capturing()

    def _recorded(self) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record()
        return event
