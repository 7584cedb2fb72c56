"""Checks of the recorder's CUDA-event timing, on the current CUDA device."""

import time
from collections.abc import Callable
from statistics import median

from results import Verdict

from laggard.sdk.cuda import CollectiveSampler, CudaTimer

STEP_NS = 20_000_000  # Long enough that a launch and a sync are a small part of it.
MAX_DISAGREEMENT = 0.05
MAX_TIMER_US = 50
MAX_SLOWDOWN = 0.02
REPLAYS = 20
MAX_GRAPH_DISAGREEMENT = 0.15  # Of different runs, so it leaves room for a change of clock.


def event_timing(torch) -> Verdict:
    step = _matmul_step(torch)
    timer = CudaTimer(torch.cuda)

    def timed_step() -> None:
        timer.begin()
        step()
        timer.end(None)

    # Both clocks time the same runs, so a GPU that changes speed does not matter.
    synchronised = [_synchronised_ns(torch, timed_step) for _ in range(20)]
    events = [ns for _, ns in timer.collect() if ns is not None]
    if len(events) != len(synchronised):
        return False, f"only {len(events)} of {len(synchronised)} steps were timed"
    error = median(abs(ours / theirs - 1) for ours, theirs in zip(events, synchronised, strict=True))
    return error <= MAX_DISAGREEMENT, (
        f"{median(events) / 1e6:.2f} ms by events, {median(synchronised) / 1e6:.2f} ms synchronised, "
        f"{error:.1%} apart (limit {MAX_DISAGREEMENT:.0%})"
    )


def timer_cost(torch) -> Verdict:
    """The GPU is busy while the timer is used, so a hidden sync would show as a whole step."""
    step = _matmul_step(torch)
    timer = CudaTimer(torch.cuda)
    costs = []
    for _ in range(50):
        before = time.perf_counter_ns()
        timer.begin()
        begun = time.perf_counter_ns()
        step()
        launched = time.perf_counter_ns()
        timer.end(None)
        timer.collect()
        costs.append(begun - before + time.perf_counter_ns() - launched)
        torch.cuda.synchronize()
    cost_us = median(costs) / 1000
    return cost_us <= MAX_TIMER_US, f"{cost_us:.1f} µs of the host's time a step (limit {MAX_TIMER_US})"


def probes_beside_work(torch) -> Verdict:
    from nvml_checks import running_monitor  # Only here, since a run on the CPU may lack nvidia-ml-py.

    step = _matmul_step(torch)

    def total_ns() -> int:  # Not a median, which would hide a stall ten times a second.
        return sum(_synchronised_ns(torch, step) for _ in range(50))

    ratios = []
    for _ in range(3):
        before = total_ns()
        with running_monitor(timeout_s=10):
            during = total_ns()
        ratios.append(2 * during / (before + total_ns()))  # Both sides, since a GPU slows as it warms.
    slowdown = median(ratios) - 1
    return slowdown <= MAX_SLOWDOWN, f"steps take {slowdown:+.1%} with the probes on (limit {MAX_SLOWDOWN:.0%})"


def graph_capture(torch) -> Verdict:
    timer = CudaTimer(torch.cuda)
    count = torch.zeros(1, device="cuda")
    timer.begin()
    count.add_(1)
    timer.end("before")  # Left unread, to tempt the timer to query it during the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        timer.begin()
        count.add_(1)
        timer.end("captured")
        steps = timer.collect()
    timer.begin()
    graph.replay()
    graph.replay()
    timer.end("replayed")
    torch.cuda.synchronize()
    timed = [(tag, ns is not None) for tag, ns in steps + timer.collect()]
    if count.item() != 3:
        return False, f"the graph computed {count.item():g}, not 3"
    if timed != [("before", True), ("captured", False), ("replayed", True)]:
        return False, f"only the captured step should lack a time, but (step, timed) is {timed}"
    return True, "the graph replays correctly, the captured step has no time, and the replay has one"


def in_graph_timing(torch) -> Verdict:
    """A step of work stands for the collective, in a graph that takes four times as long."""
    step, errors = _matmul_step(torch), []
    sampler = CollectiveSampler(torch.cuda, CudaTimer(torch.cuda), errors.append)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for repeats in (0, 1, 3):
            after = sampler.before_collective()
            for _ in range(repeats):
                step()
            if after:
                after()

    def replay():
        sampler.begin()
        graph.replay()
        done = torch.cuda.Event()
        done.record()
        return sampler.end(), done

    waited_for, expected = [], []
    for _ in range(REPLAYS):
        expected.append(_synchronised_ns(torch, step))
        sample, done = replay()
        done.synchronize()
        waited_for.append(sampler.read(sample))
    step_ns = median(expected)
    # As async scheduling does: the next replay is launched while this one runs, here when it is half done.
    in_flight = []
    for _ in range(REPLAYS):
        in_flight.append(replay())
        if len(in_flight) > 1:
            in_flight[-2][1].synchronize()
        time.sleep(2 * step_ns / 1e9)
    torch.cuda.synchronize()
    overlapped = [sampler.read(sample) for sample, _ in in_flight]
    # Replayed again before the GPU has reached it, so any time would be another replay's.
    overtaken, _ = replay(), replay()
    torch.cuda.synchronize()
    if errors:
        raise errors[0]
    if sampler.read(overtaken[0]) is not None:
        return False, "a replay that the GPU had not reached was given a time"
    read = [[ns for ns in times if ns is not None] for times in (waited_for, overlapped)]
    told = f"{len(read[0])} of {REPLAYS} replays timed one by one, and {len(read[1])} of {REPLAYS} overlapped"
    if len(read[0]) < REPLAYS or len(read[1]) < REPLAYS // 2:
        return False, f"only {told}"
    error = max(abs(median(times) / step_ns - 1) for times in read)
    return error <= MAX_GRAPH_DISAGREEMENT, (
        f"{told}, {error:.1%} from a synchronised timing (limit {MAX_GRAPH_DISAGREEMENT:.0%})"
    )


# The captures are last: a broken one spoils the CUDA context for the rest.
CHECKS = {
    "Event timing against a synchronised timing": event_timing,
    "Cost of event timing": timer_cost,
    "Probes beside GPU work": probes_beside_work,
    "A step during graph capture": graph_capture,
    "Timing inside a graph": in_graph_timing,
}


def _synchronised_ns(torch, work: Callable[[], None]) -> int:
    torch.cuda.synchronize()
    began_ns = time.perf_counter_ns()
    work()
    torch.cuda.synchronize()
    return time.perf_counter_ns() - began_ns


def _matmul_step(torch) -> Callable[[], None]:
    """Launches about STEP_NS of work and does not wait for it."""
    matrix, product = torch.randn(4096, 4096, device="cuda"), torch.zeros(4096, 4096, device="cuda")

    def launch(repeats: int = 1) -> None:
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)

    one_ns = min(_synchronised_ns(torch, launch) for _ in range(10))
    return lambda: launch(max(1, round(STEP_NS / one_ns)))
