"""What a report could not see, and how to turn it on."""

from collections import Counter
from collections.abc import Iterator

from laggard.diagnosis.causes.cpu_fallback import IDLE_PERCENT
from laggard.records.engines import ENGINES, EngineSettings
from laggard.records.outcomes import MATERIAL_SHARE
from laggard.records.summary import UNDER_CUDA, Summary
from laggard.runtime.units import several

DROP_STAGES = {
    "recorder": "in the engine, as when the agent is away or behind",
    "unreadable": "by the agent, as torn or malformed",
    "traces": "as traces over their budget (raise trace_kb_per_s)",
    "gpu_probes": "as GPU readings that the agent did not take in time",
    "spool": "from a full spool, while the collector was away (raise spool_mb)",
    "collector": "by the collector, as invalid",
    "store": "from the embedded store, oldest first, to stay within its cap (raise store_gb)",
    "otlp": "by the collector, as invalid spans",
    "scrapes": "as scrapes that the agent did not take in time",
    "otlp_out": "as slow traces that the tracing system did not take",
}
MIN_GPU_SAMPLES = 10
_SETUPS = {  # By a setting and the least value that turns it on.
    ("draft_tokens", 1): "Speculative decoding: the usual share of rejected drafts counts as own work.",
    ("stages", 2): "Pipeline parallelism: a stage that was slow all along counts as own work.",
    ("groups", 2): "Data parallelism: where engines share experts, waiting for another is unexplained.",
    ("adapters", 1): "LoRA: the wait for an adapter's slot is measured, but not the loading of its weights.",
    ("kv_connector", 1): "A KV connector: the wait for remote KV is measured, but not a transfer within a step.",
    ("multimodal", 1): "A multimodal model: the time of encoding images, audio and video is unexplained.",
    ("front_ends", 2): "Several API servers: a block of any of them is charged to requests on all.",
}


def not_visible(summary: Summary) -> list[str]:
    lines = [dropped_sentence(stage, count) for stage, count in sorted(summary.drops.items())]
    lines += [*_failed_causes(summary), *_missing_legs(summary)]
    lines += [
        f"Recording is off at {agent.agent}. Turn it on with `laggard recording on`."
        for agent in summary.agents
        if not agent.recording_on
    ]
    lines += [line for process in summary.processes for line in process.not_visible]
    if summary.outcomes.total():
        said_by_agents = [line for agent in summary.agents for line in agent.not_visible]
        lines += [*_missing_from_requests(summary), *_missing_from_engine(summary), *said_by_agents]
        # An agent that has no readings says why.
        if not summary.gpus and not _is_on_cpus(summary) and not any("GPU" in line for line in said_by_agents):
            lines.append("GPU clocks and heat: no readings.")
        lines += _missing_from_gpus(summary)
        if "server" in summary.observers:
            lines.append("The client's side: `network` ends when the server has sent the last byte.")
        if summary.from_rollups:
            lines.append("Exact percentiles: these are from rollups of whole minutes or hours, within 1%.")
    return list(dict.fromkeys(lines))


def to_explain(summary: Summary) -> str:
    """The one piece of evidence that is likeliest to explain unexplained time, and how to get it."""
    engines = {verdict.engine.lower() for verdict, _ in summary.verdicts}
    if 2 * sum(verdict.from_steps for verdict, _ in summary.verdicts) < len(summary.verdicts):
        return f"The engine's steps and pauses would explain it. {_how_to_record(engines)}"
    if summary.drops["recorder"] or summary.drops["spool"]:
        return "Records were dropped, and their steps may have explained it. `laggard doctor` says why."
    if summary.tail_ms.get("network", 0) > summary.tail_ms.get("e2e", 0) / 4:
        return "Much of it lies after the engine. Put `laggard proxy` before each gateway, to see which one holds it."
    if "host" not in summary.tables:
        return (
            "Samples of the engine's processes would show a stop, a CPU quota or a neighbour. "
            "Run the agent on the engine's host; in a pod, set shareProcessNamespace: true."
        )
    if "gpus" not in summary.tables and any(process.device.startswith("cuda") for process in summary.processes):
        return "GPU clocks would show throttling or a neighbour. `laggard doctor` on that host says why none are read."
    return (
        "The steps and the host show no reason. A profile of the engine while it is slow would: "
        "`laggard explain` gives the replica and the time."
    )


def _is_on_cpus(summary: Summary) -> bool:
    return {process.device for process in summary.processes} - {""} == {"cpu"}


def dropped_sentence(stage: str, count: int) -> str:
    return f"Records dropped {DROP_STAGES.get(stage, f'in {stage}')}: {count:,}."


def _failed_causes(summary: Summary) -> list[str]:
    requests = Counter[str]()
    for verdict, weight in summary.verdicts:
        requests.update(dict.fromkeys(verdict.failed_causes, weight))
    return [
        f"The code for {name} failed on {several(count, 'request')}, whose verdicts lack it. "
        "That is a fault in Laggard: please report it with the traceback from the log."
        for name, count in sorted(requests.items())
    ]


def _missing_legs(summary: Summary) -> Iterator[str]:
    how = "Start the engines of both pools with `laggard run`, and give them one collector."
    if alone := sum(weight for verdict, weight in summary.verdicts if verdict.leg == "decode"):
        yield f"The prefill leg of {several(alone, 'request')}, whose times therefore begin at the decode engine. {how}"
    if "legs" in summary.tables and summary.outcomes["cancelled"] >= MATERIAL_SHARE * summary.outcomes.total():
        yield f"Any decode engine that is not recorded: after a minute, its calls count as cancelled. {how}"


def _all_idle(summary: Summary) -> bool:
    peaks = [gpu.readings["utilization_percent"][-1] for gpu in summary.gpus if gpu.samples >= MIN_GPU_SAMPLES]
    return bool(peaks) and all(peak is not None and peak <= IDLE_PERCENT for peak in peaks)


def _missing_from_requests(summary: Summary) -> Iterator[str]:
    completed, measured = summary.outcomes["completed"], summary.latency.keys()
    engines = {verdict.engine.lower() for verdict, _ in summary.verdicts}
    if "steps" not in summary.tables:
        yield (
            "Scheduler steps, ranks, pauses and the host: without them own work is estimated and causes are inferred. "
            + _how_to_record(engines)
        )
    if "none" in summary.clocks:
        yield "Which requests overlapped: there are no start times, so none can be blamed."
    if completed and not measured & {"ttft", "inference", "prefill"}:
        yield "The first token: TTFT was not measured, as when nothing is streamed."
    if "tpot" in measured and "itl" not in measured:
        yield "Single gaps between tokens: a stall inside a stream shows only in its TPOT."
    if completed and "queue" not in measured:
        if engines != {"llama.cpp"}:
            yield "Queue against prefill: add the engine's spans (OTLP)."
        elif "gauges" not in summary.tables:
            yield "The queue for a slot: start llama.cpp with `--metrics`, and give Laggard `--scrape URL/metrics`."
    if summary.sources == {"spans"} and not summary.outcomes["cancelled"] and "vllm" in engines:
        yield "Requests that their client gave up: vLLM sends no span for them."


def _how_to_record(engines: set[str]) -> str:
    with_plugin = {name: engine.title for name, engine in ENGINES.items() if engine.oldest}
    if not engines.isdisjoint(with_plugin):
        return "Start the engine with `laggard run`."
    return f"`laggard run` records them in {' and '.join(with_plugin.values())}, and the SDK in an engine of your own."


def _missing_from_engine(summary: Summary) -> Iterator[str]:
    has_steps = "steps" in summary.tables
    if has_steps and not any(rank.step for rank in summary.ranks):
        yield "Ranks' step times: none were recorded."
    if any(not rank.collective for rank in summary.ranks):
        yield UNDER_CUDA
    if has_steps and "pauses" not in summary.tables and not summary.agents:
        yield "Garbage collections and a blocked front end: no pauses were recorded."
    timed = summary.latency["e2e"].count if "e2e" in summary.latency else 0
    if (unjudged := timed - sum(weight for _, weight in summary.verdicts)) > summary.outcomes["completed"] / 20:
        yield f"Causes of {unjudged:,} requests: they have no verdict, or not yet."
    for (setting, least), line in _SETUPS.items():
        if any(_amount(EngineSettings.of([process]), setting) >= least for process in summary.processes):
            yield line
    if has_steps and "host" not in summary.tables:
        yield "The engine's processes (state, run-queue wait, CPU quota): no samples."


def _amount(settings: EngineSettings, setting: str) -> int:
    return settings.number(setting) or int(settings.value(setting) == "true")


def _missing_from_gpus(summary: Summary) -> Iterator[str]:
    if summary.gpus and "steps" in summary.tables and not any(rank.gpu for rank in summary.ranks):
        yield "Which rank runs on which GPU: without that, no GPU is blamed."
    if summary.outcomes["completed"] and _all_idle(summary):
        yield "Why the GPUs stood idle throughout: the model may be running on the CPU, or on another host."
