"""What a report could not see, and how to turn it on."""

from laggard.records.rows import Process
from laggard.records.summary import UNDER_CUDA, Summary

DROP_STAGES = {
    "recorder": "in the engine, as when the agent is away or behind",
    "unreadable": "by the agent, as torn or malformed",
    "traces": "as traces over their budget (raise trace_kb_per_s)",
    "gpu_probes": "as GPU readings that the agent did not take in time",
    "spool": "from a full spool, while the collector was away (raise spool_mb)",
    "collector": "by the collector, as invalid",
}
_SETUPS = {
    "--speculative-config.num_speculative_tokens": "Speculative decoding: rejected drafts count as own work.",
    "--pipeline-parallel-size": "Pipeline parallelism: steps overlap, so much may be unexplained.",
    "--data-parallel-size": "Data parallelism: each engine is judged alone, so waiting for another is unexplained.",
    "--api-server-count": "Several API servers: a block of any of them is charged to requests on all.",
}


def _is_on(process: Process, flag: str) -> bool:
    off = ("0",) if "speculative" in flag else ("0", "1")
    return any(name.startswith(flag.partition(".")[0]) and value not in off for name, value in process.settings.items())


def not_visible(summary: Summary) -> list[str]:
    lines = [dropped_sentence(stage, count) for stage, count in sorted(summary.drops.items())]
    lines += [
        f"Recording is off at {agent.agent}. Turn it on with `laggard recording on`."
        for agent in summary.agents
        if not agent.recording_on
    ]
    lines += [line for process in summary.processes for line in process.not_visible]
    if summary.outcomes.total():
        said_by_agents = [line for agent in summary.agents for line in agent.not_visible]
        lines += said_by_agents + _missing_evidence(summary, any("GPU" in line for line in said_by_agents))
    return list(dict.fromkeys(lines))


def dropped_sentence(stage: str, count: int) -> str:
    return f"Records dropped {DROP_STAGES.get(stage, f'in {stage}')}: {count:,}."


def _missing_evidence(summary: Summary, gpus_explained: bool) -> list[str]:
    completed = summary.outcomes["completed"]
    unjudged = completed - sum(weight for _, weight in summary.verdicts)
    missing = {
        "Scheduler steps: start the engine with `laggard run`.": "steps" not in summary.tables,
        "Ranks' step times: none were recorded.": not any(rank.step for rank in summary.ranks),
        UNDER_CUDA: any(not rank.collective for rank in summary.ranks),
        "Garbage collections and a blocked front end: no pauses were recorded.": "pauses" not in summary.tables
        and not summary.agents,
        f"Causes of {unjudged:,} requests: they have no verdict, or not yet.": unjudged > completed / 20,
        **{line: any(_is_on(process, flag) for process in summary.processes) for flag, line in _SETUPS.items()},
        "The engine's processes (state, run-queue wait, CPU quota): no samples.": "host" not in summary.tables,
        "GPU clocks and heat: no readings.": not summary.gpus and not gpus_explained,
        "Which rank runs on which GPU: without that, no GPU is blamed.": bool(summary.gpus)
        and not any(rank.gpu for rank in summary.ranks),
        "The client's side: `network` ends when the server has sent the last byte.": "server" in summary.observers,
        "Exact percentiles: these are from rollups of whole minutes or hours, within 1%.": summary.from_rollups,
    }
    return [line for line, is_missing in missing.items() if is_missing]
