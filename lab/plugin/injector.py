"""Faults inside the engine's processes. On SIGUSR2 a process does what `<name>.order` says, and logs when."""

import functools
import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

_heap = []
_slow = {"until_ns": 0, "ms": 0.0}
_stretch = {"factor": 1.0}
_in_next_step = []


def install() -> None:
    import fastapi
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    _after(fastapi.FastAPI, "__init__", lambda _: _listen("api"))
    _after(Scheduler, "__init__", lambda scheduler: _listen(_name(scheduler, "engine")))
    _after(WorkerWrapperBase, "init_device", lambda wrapper: _hook_worker(wrapper.worker))


def install_in_sglang() -> None:
    if module := sys.modules.get("sglang.srt.managers.scheduler"):
        _after(module.Scheduler, "__init__", _hook_sglang_rank)


def _hook_sglang_rank(scheduler) -> None:
    """The first rank's process is the scheduler too."""
    from sglang.srt.runtime_context import get_parallel

    rank, runner = get_parallel().tp_rank, scheduler.tp_worker.model_runner
    runner.forward = _with_faults(f"worker{rank}", runner.forward, has_work=lambda _: True)
    _listen(f"worker{rank}", *["engine"] * (rank == 0))


def _after(owner, method, action) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        action(self)
        return result

    setattr(owner, method, wrapper)


def _name(owner, role: str) -> str:
    """The second data-parallel engine's processes are `dp1-engine` and `dp1-worker0`."""
    group = owner.vllm_config.parallel_config.data_parallel_index
    return f"dp{group}-{role}" if group else role


def _file(name: str, suffix: str) -> Path:
    return Path(os.environ["LAB_FAULTS"], f"{name}.{suffix}")


def _listen(*names: str) -> None:
    def obey(*_) -> None:
        for name in names:
            if (file := _file(name, "order")).exists():
                order = json.loads(file.read_text())
                file.unlink()
                _ORDERS[order.pop("do")](name, **order)

    signal.signal(signal.SIGUSR2, obey)
    for name in names:
        _file(name, "pid").write_text(str(os.getpid()))


def _logged(name: str, action) -> None:
    start_ns = time.time_ns()
    action()
    with _file(name, "log").open("a") as log:
        print(start_ns, time.time_ns(), file=log)


def _spin(ms: float) -> None:
    until = time.perf_counter() + ms / 1000
    while time.perf_counter() < until:
        pass


def _stretched(owner, method: str):
    own = vars(owner).get(method)

    def stretched(*args, **kwargs):
        began = time.perf_counter()
        # The class is asked each time, since the recorder may wrap it after this.
        result = own(*args, **kwargs) if own else getattr(type(owner), method)(owner, *args, **kwargs)
        _spin((_stretch["factor"] - 1) * (time.perf_counter() - began) * 1000)
        return result

    return stretched


def _hook_worker(worker) -> None:
    name, execute = _name(worker, f"worker{worker.rank}"), _stretched(worker.model_runner, "execute_model")
    worker.model_runner.sample_tokens = _stretched(worker.model_runner, "sample_tokens")
    worker.model_runner.execute_model = _with_faults(name, execute, lambda output: output.total_num_scheduled_tokens)
    _listen(name)


def _with_faults(name: str, execute, has_work):
    def slowed(step, *args, **kwargs):
        if has_work(step) and time.time_ns() < _slow["until_ns"]:
            _logged(name, lambda: _spin(_slow["ms"]))
        while _in_next_step:
            _logged(name, _in_next_step.pop())
        return execute(step, *args, **kwargs)

    return slowed


def _slow_transfers(name: str, ms: float, seconds: float) -> None:
    """NIXL says that each transfer is still in flight until it has lasted this long, as over a slow link."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    nixl, began = get_kv_transfer_group().connector_worker.nixl_wrapper, {}
    check, until_ns = functools.partial(type(nixl).check_xfer_state, nixl), time.time_ns() + int(seconds * 1e9)

    def slowed(handle):
        state, now_ns = check(handle), time.time_ns()
        if now_ns < until_ns:
            began.setdefault(handle, now_ns)
        if handle in began and now_ns < began[handle] + ms * 1e6:
            return "PROC"
        if handle in began and state != "PROC":
            with _file(name, "log").open("a") as log:
                print(began.pop(handle), now_ns, file=log)
        return state

    nixl.check_xfer_state = slowed


def _grow_heap(name: str, objects: int) -> None:
    """An engine freezes its start-up heap, so a long collection needs objects made later."""

    def grow() -> None:
        gc.disable()
        _heap[:] = [[] for _ in range(objects)]
        gc.enable()
        gc.collect()

    _logged(name, grow)


def _compile(operations: int) -> None:
    import torch

    def fresh(x):
        for _ in range(operations):
            x = x.sin() + 1
        return x

    # A new code object, or dynamo would find it compiled already.
    fresh.__code__ = fresh.__code__.replace(co_name=f"fresh_{time.time_ns()}")
    torch.compile(fresh, backend="aot_eager")(torch.ones(4))


_ORDERS = {
    "heap": _grow_heap,
    "collect": lambda name: _logged(name, gc.collect),
    "freeze": lambda name: _logged(name, gc.freeze),
    "block": lambda name, ms: _logged(name, lambda: time.sleep(ms / 1000)),
    "slow": lambda _, ms, seconds: _slow.update(ms=ms, until_ns=time.time_ns() + int(seconds * 1e9)),
    "stretch": lambda name, factor: _logged(name, lambda: _stretch.update(factor=factor)),
    "slow_transfers": _slow_transfers,
    "compile": lambda _, operations: _in_next_step.append(functools.partial(_compile, operations)),
}
