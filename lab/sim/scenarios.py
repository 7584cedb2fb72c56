"""Each fault, with its healthy twin: the same engine and feature, on the same arrivals."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lab.sim.labels import Window
from lab.sim.plan import REPLICA, Call, Change, Plan, Run
from lab.sim.traffic import FOREVER, Draw


class Scenario(NamedTuple):
    healthy: Plan
    faulty: Plan | None = None
    windows: Callable[[Run], list[Window]] = lambda _run: []


def _plus(plan: Plan, calls: Iterable[Call], **settings: object) -> Plan:
    return replace(plan, calls=[*plan.calls, *calls], **settings)


def _ids(calls: Iterable[Call]) -> list[str]:
    return [call.id for call in calls]


def _holders(plan: Plan) -> list[Call]:
    return [call for call in plan.calls if call.injected]


def _while_present(cause: str, calls: list[Call], run: Run) -> Window:
    """From the first of these calls until the last is done, with them to blame."""
    end = max(run.results[call.id].done for call in calls)
    return Window(cause, min(call.at for call in calls), end, {"requests": _ids(calls)})


def _own_wait(d: Draw, plan: Plan, cause: str, wait: str, calls: list[Call]) -> Scenario:
    """Each of these calls waits long for something of its own. In the twin it comes at once."""
    quick = [replace(call, **{wait: d.uniform(0.002, 0.015)}) for call in calls]
    windows = [Window(cause, c.at, c.at + getattr(c, wait), only=[c.id], metric="ttft") for c in calls]
    return Scenario(_plus(plan, quick), _plus(plan, calls), lambda _run: windows)


def _ordinary(d: Draw, name: str, at: float, **more: object) -> Call:
    return Call(name, at, d.length(d.prompt), d.length(d.output), injected=True, **more)


def grammar(d: Draw) -> Scenario:
    plan = d.some(d.plan(crowding=1.3), 0.2, lambda: {"schema": "flat", "compile_s": d.uniform(0.001, 0.01)})
    calls = [
        _ordinary(d, f"nested-{k}", at, schema=f"nested-{k}", compile_s=d.spread(0.3, 3))
        for k, at in enumerate(d.times(10))
    ]
    return _own_wait(d, plan, "grammar_compile", "compile_s", calls)


def remote_kv(d: Draw) -> Scenario:
    plan = d.some(d.plan(crowding=1.6), 0.3, lambda: {"transfer_s": d.uniform(0.002, 0.015)})
    calls = [_ordinary(d, f"remote-{k}", at, transfer_s=d.spread(0.3, 2)) for k, at in enumerate(d.times(10))]
    return _own_wait(d, plan, "kv_transfer", "transfer_s", calls)


def idle_connector(d: Draw) -> Scenario:
    """Nothing else runs, so vLLM takes an empty step each millisecond. The awaited prompt fills the cache."""
    plan = replace(d.plan(), calls=[])
    calls = [
        Call(f"remote-{k}", 4 * k, round(plan.cache_tokens * d.uniform(0.5, 0.8)), d.length(d.output, 0.2))
        for k in range(8)
    ]
    return _own_wait(d, plan, "kv_transfer", "transfer_s", [replace(c, transfer_s=d.uniform(0.3, 0.8)) for c in calls])


def adapter_slot(d: Draw) -> Scenario:
    slots = d.randint(1, 3)
    plan, calls, windows = d.plan(crowding=2.5, adapter_slots=slots), [], []
    for k, at in enumerate(d.times(3)):
        end = at + d.seconds * d.uniform(0.08, 0.12)
        users = [
            replace(_ordinary(d, f"user-{k}-{n}", at, adapter=f"common-{n}"), output=FOREVER, until=end)
            for n in range(slots)
        ]
        others = [
            _ordinary(d, f"other-{k}-{n}", at + (end - at) * d.uniform(0.1, 0.5), adapter=f"rare-{k}") for n in range(3)
        ]
        calls += users + others
        culprit = {"subject": f"rare-{k}", "requests": _ids(users)}
        windows.append(Window("lora_load", at, end, culprit, _ids(others), "ttft"))
    return Scenario(_plus(plan, calls, adapter_slots=slots + 1), _plus(plan, calls), lambda _run: windows)


def blocked_head(d: Draw) -> Scenario:
    """A prompt that does not fit keeps out the short ones behind it, while the cache is under half full."""
    d.prompt, d.concurrency = d.spread(30, 120), d.uniform(2, 4)
    plan, at = d.plan(held=0), d.times(1)[0]
    cache, end = round(d.uniform(12_000, 24_000)), at + d.seconds * d.uniform(0.2, 0.3)
    held = d.uniform(0.3, 0.38)
    holder = Call("holder", -2, round(held * cache), FOREVER, True, end)
    head = Call("head", at, round((1.03 - held) * cache), 4, True)
    plan = _plus(plan, [holder], cache_tokens=cache)

    def windows(run: Run) -> list[Window]:
        return [Window("kv_full", at, run.results[head.id].done, {"requests": [head.id, holder.id]}, metric="ttft")]

    return Scenario(_plus(plan, [replace(head, prompt=cache // 4)]), _plus(plan, [head]), windows)


def preemption(d: Draw) -> Scenario:
    """Long answers outgrow the cache. The twin's is large enough."""
    d.prompt, d.concurrency = d.spread(20, 60), d.uniform(2, 3)
    at, output = d.times(1)[0], d.randint(300, 420)
    growing = [Call(f"long-{k}", at + 0.02 * k, 32, output, True) for k in range(d.randint(9, 13))]
    grown = len(growing) * (32 + output)
    plan = d.plan(room=grown, held=d.uniform(0.5, 0.55))
    held = sum(call.prompt + at / d.step_s + output for call in _holders(plan))

    def windows(run: Run) -> list[Window]:
        whole = replace(_while_present("kv_full", growing, run), culprit={"requests": _ids(growing + _holders(plan))})
        others = [call.id for call in plan.calls if not call.injected and call.id not in run.evicted]
        evicted = run.evicted - set(_ids(_holders(plan)))
        return [
            replace(whole, cause="preemption", only=evicted, metric="gap"),
            replace(whole, only=others, metric="ttft"),
        ]

    small = round(held + grown * d.uniform(0.4, 0.6))
    return Scenario(_plus(plan, growing), _plus(plan, growing, cache_tokens=small), windows)


def burst(d: Draw) -> Scenario:
    slots, at = d.randint(18, 32), d.times(1)[0]
    plan = d.plan(crowding=3, room=slots * 100, slots=slots)
    calls = [
        Call(f"burst-{k}", at + 0.002 * k, d.length(24), d.length(40), True, tenant="burst")
        for k in range(round(slots * d.uniform(3, 5)))
    ]
    return Scenario(_plus(plan, calls[:3]), _plus(plan, calls), lambda run: [_while_present("queueing", calls, run)])


def long_prompts(d: Draw) -> Scenario:
    tokens = d.spread(0.6, 1.2) / d.step_s * 250
    plan = d.plan(crowding=2, room=tokens)
    calls = [Call(f"long-{k}", at, round(tokens * d.uniform(0.7, 1)), 2, True) for k, at in enumerate(d.times(3))]
    return Scenario(
        _plus(plan, [replace(call, prompt=round(2 * d.prompt)) for call in calls]),
        _plus(plan, calls),
        lambda run: [_while_present("prefill_stall", [call], run) for call in calls],
    )


def costly_sampling(d: Draw) -> Scenario:
    plan = d.some(d.plan(crowding=4, room=1500), 0.2, lambda: {"sampling": {"logprobs": 1, "top_p": 0.9}})
    costly = {"n": d.randint(4, 8), "logprobs": 20, "frequency_penalty": 0.5}
    calls = [Call(f"costly-{k}", at, 48, d.randint(35, 55), True, sampling=costly) for k, at in enumerate(d.times(2))]
    return Scenario(
        _plus(plan, [replace(call, sampling={"n": costly["n"], "logprobs": 1}) for call in calls]),
        _plus(plan, calls),
        lambda run: [_while_present("sampling_cost", [call], run) for call in calls],
    )


def stream_interval(d: Draw) -> Scenario:
    interval = round(d.uniform(0.35, 0.7) / d.step_s)
    d.output, d.prompt = max(d.output, 2 * interval), d.spread(40, 250)
    plan = d.plan(stream_interval=2)
    windows = [Window("output_buffering", 0, 2 * d.seconds, metric="gap")]
    return Scenario(plan, replace(plan, stream_interval=interval), lambda _run: windows)


def graph_miss(d: Draw) -> Scenario:
    """A crowd takes the batch beyond the largest graph. The twin has one large enough."""
    d.prompt, d.concurrency, d.eager_steps = d.spread(150, 500), d.uniform(3, 4.5), d.uniform(2.5, 4)
    largest, at = d.choice((24, 32, 40)), d.times(1)[0]
    plan = d.plan(crowding=4, room=largest * 150, slots=256, largest_graph=largest)
    crowd = [Call(f"crowd-{k}", at + 0.002 * k, 16, d.randint(80, 100), True) for k in range(largest)]
    return Scenario(
        _plus(plan, crowd, largest_graph=2 * largest),
        _plus(plan, crowd),
        lambda run: [Window("cuda_graph_miss", run.beyond_graphs[0], run.beyond_graphs[-1])],
    )


def _changed(d: Draw, plan: Plan, cause: str, culprit: dict, **how: object) -> Scenario:
    start = d.seconds * d.uniform(0.3, 0.45)
    change = Change(**{"start": start, "end": start + d.seconds * d.uniform(0.25, 0.35)} | how)
    windows = [Window(cause, change.start, change.end, culprit)]
    return Scenario(plan, replace(plan, change=change), lambda _run: windows)


def acceptance_falls(d: Draw) -> Scenario:
    d.output, d.concurrency, d.prompt = d.spread(120, 200), d.uniform(8, 12), d.spread(60, 300)
    plan = d.plan(crowding=1.2, draft_tokens=d.randint(2, 5), acceptance=d.uniform(0.7, 0.85), largest_graph=512)
    return _changed(d, plan, "speculation_miss", {}, acceptance=d.uniform(0.02, 0.2))


def slow_stage(d: Draw) -> Scenario:
    stages = d.choice((2, 4))
    rank = d.randrange(stages)
    plan = d.plan(crowding=5, stages=stages)
    return _changed(d, plan, "rank_straggler", {"rank": rank}, ranks=[rank], slowdown=d.uniform(2.5, 4))


def late_ranks(d: Draw, widths: tuple[int, ...], late: int) -> Scenario:
    """Async scheduling hides a launch that is late by less than a step."""
    plan = d.plan(crowding=4, width=d.choice(widths))
    ranks, how = d.sample(range(plan.width), late), d.choice(("late_s", "slow_launch_s"))
    return _changed(d, plan, "rank_straggler", {"ranks": ranks}, ranks=ranks, **{how: d.step_s * d.uniform(1.8, 3)})


def slow_steps(d: Draw) -> Scenario:
    """For most of the run, so that the slow steps are the usual ones."""
    d.step_s, d.concurrency, d.prompt = d.uniform(0.018, 0.03), d.uniform(2, 3), d.spread(60, 300)
    d.steps = round(42 / d.step_s)
    return _changed(d, d.plan(crowding=4), "slow_steps", {}, start=d.uniform(7, 10), end=2 * d.seconds, slowdown=3)


def uneven_engines(d: Draw) -> Scenario:
    """For a while every call goes to one of two data-parallel engines."""
    d.steps, d.concurrency, d.prompt = 800, d.uniform(5, 7), d.spread(40, 200)
    plan = d.plan(crowding=2, groups=2, in_process=False)
    plan = replace(plan, slots=len(_holders(plan)) // 2 + round(1.45 * d.concurrency))
    group, start, end = d.randrange(2), 0.3 * d.seconds, 0.65 * d.seconds
    calls = [replace(call, group=group) if start <= call.at < end else call for call in plan.calls]
    sent = [call.id for call in calls if call.group == group and call.at >= start]
    # The backlog outlasts the uneven routing.
    windows = [Window("replica_imbalance", start, 2 * d.seconds, {"replica": REPLICA}, sent, "ttft")]
    return Scenario(plan, replace(plan, calls=calls), lambda _run: windows)


def healthy(d: Draw, **layout: object) -> Scenario:
    return Scenario(d.plan(crowding=1.5, **layout))


SCENARIOS: dict[str, Callable[[Draw], Scenario]] = {
    "in_process": partial(healthy, in_process=True),
    "separate_workers": partial(healthy, width=2),
    "two_stages": partial(healthy, stages=2),
    "four_stages": partial(healthy, stages=4),
    "data_parallel": partial(healthy, groups=2, in_process=False),
    "grammar": grammar,
    "adapter_slot": adapter_slot,
    "remote_kv": remote_kv,
    "idle_connector": idle_connector,
    "blocked_head": blocked_head,
    "preemption": preemption,
    "burst": burst,
    "long_prompts": long_prompts,
    "costly_sampling": costly_sampling,
    "stream_interval": stream_interval,
    "graph_miss": graph_miss,
    "acceptance_falls": acceptance_falls,
    "slow_stage": slow_stage,
    "uneven_engines": uneven_engines,
    "late_rank": partial(late_ranks, widths=(2, 4, 8), late=1),
    "two_late_ranks": partial(late_ranks, widths=(4, 8), late=2),
    "slow_steps": slow_steps,
}


def draw(name: str, seed: int) -> Scenario:
    """The same whichever others are played."""
    return SCENARIOS[name](Draw(f"{name} {seed}"))
