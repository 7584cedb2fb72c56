"""Times work on a GPU without waiting for it."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

MAX_PENDING = 64
# A graph's first collective also waits for a late launch. It lines the ranks up, so the second waits only for kernels.
SAMPLED_IN_GRAPH = 2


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
        self._start = self._recorded() if len(self._pending) < MAX_PENDING and self.may_touch() else None

    def end(self, tag: Any) -> None:
        start, self._start = self._start, None
        end = self._recorded() if start is not None and self.may_touch() else None
        self._pending.append((tag, start, end))

    def collect(self) -> list[tuple[Any, int | None]]:
        """The tags whose work is done, in order, each with its nanoseconds on the GPU."""
        done: list[tuple[Any, int | None]] = []
        may_touch = bool(self._pending) and self.may_touch()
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

    def may_touch(self) -> bool:
        if self._thread is None:
            self._thread = threading.get_ident()
        return self._thread == threading.get_ident() and not self._cuda.is_current_stream_capturing()

    def _recorded(self) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record()
        return event


class Sample:
    """Events in the order of their stream. A collective lies between the last two."""

    def __init__(self, *events: Any) -> None:
        self.events = events
        self.ns: int | None = None


class CollectiveSampler:
    """Times one collective of each step: in the first graph that it replays, or else the first that it launches.

    A captured collective runs no Python when it is replayed. External events become nodes of the graph, and each
    replay records them anew. So they are read when the step is done or just before the next replay, whichever comes
    first; with async scheduling that is the replay. An ordinary event from before the replay proves that the times
    are not an earlier replay's. A sample that cannot be read stays None: another collective would not compare with
    what the other ranks timed.
    """

    def __init__(self, cuda: Any, timer: CudaTimer, failed: Callable[[Exception], None]) -> None:
        self._cuda, self._timer, self._failed = cuda, timer, failed
        self._working, self._follows_graphs, self._wanted = True, False, False
        self._sample: Sample | None = None
        self._seen = 0  # Collectives in the capture that is under way.
        self._captured: list[Any] = []
        self._events: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()  # They must live as long as their graph.
        self._unread: WeakKeyDictionary[Any, Sample] = WeakKeyDictionary()

    def begin(self) -> None:
        self._wanted, self._sample = True, None

    def end(self) -> Sample | None:
        self._wanted = False
        return self._sample

    def before_collective(self) -> Callable[[], None] | None:
        """Returns what to call after it, if this one is timed."""
        try:
            if self._working and self._cuda.is_current_stream_capturing():
                return self._before_captured()
            if self._working and self._wanted and self._timer.may_touch():
                self._wanted, start = False, self._recorded()
                return lambda: self._guarded(lambda: setattr(self, "_sample", Sample(start, self._recorded())))
        except Exception as error:
            self._give_up(error)
        return None

    def read(self, sample: Sample | None) -> int | None:
        """Only the first call looks at the events."""
        if sample is None:
            return None
        events, sample.events = sample.events, ()
        try:
            if events and self._working and self._timer.may_touch() and all(each.query() for each in events[::-1]):
                gaps_ms = [start.elapsed_time(end) for start, end in pairwise(events)]
                sample.ns = round(gaps_ms[-1] * 1e6) if min(gaps_ms) >= 0 else None
        except Exception as error:
            self._give_up(error)
        return sample.ns

    def _before_captured(self) -> Callable[[], None] | None:
        if not self._follows_graphs:
            self._follows_graphs = True
            self._precede("capture_end", self._capture_ends)
            self._precede("replay", self._replays)
        self._seen += 1
        if self._seen != SAMPLED_IN_GRAPH:
            return None
        events = self._captured = [self._recorded(external=True)]
        return lambda: self._guarded(lambda: events.append(self._recorded(external=True)))

    def _precede(self, method: str, hook: Callable[[Any], None]) -> None:
        """On the class, since a wrapper on a graph would be a cycle that keeps its memory."""
        original = getattr(self._cuda.CUDAGraph, method)

        def preceded(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._guarded(hook, graph)
            return original(graph, *args, **kwargs)

        setattr(self._cuda.CUDAGraph, method, preceded)

    def _capture_ends(self, graph: Any) -> None:
        self._events[graph] = self._captured
        self._seen, self._captured = 0, []

    def _replays(self, graph: Any) -> None:
        self.read(self._unread.pop(graph, None))
        if self._wanted and self._working and len(events := self._events.get(graph, ())) == 2:
            self._wanted = False
            if self._timer.may_touch():
                self._sample = self._unread[graph] = Sample(self._recorded(), *events)

    def _recorded(self, **options: bool) -> Any:
        event = self._cuda.Event(enable_timing=True, **options)
        event.record()
        return event

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._working:
            self._working = False
            self._failed(error)
