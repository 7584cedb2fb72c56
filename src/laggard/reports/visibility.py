"""What a report could not see, and how to turn it on."""

from laggard.records.summary import Summary

DROP_STAGES = {
    "recorder": "in the engine, while the agent was away or behind",
    "unreadable": "by the agent, as torn or malformed",
    "traces": "as traces over their budget (raise trace_kb_per_s)",
    "gpu_probes": "as GPU readings that the agent did not take in time",
    "spool": "from a full spool, while the collector was away (raise spool_mb)",
    "collector": "by the collector, as invalid",
}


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
    missing = {
        "Scheduler steps: start the engine with `laggard run`.": "steps" not in summary.tables,
        "Ranks' step times: none were recorded.": not any(rank.step for rank in summary.ranks),
        "Time in collectives: it is not measured on GPUs, or where some collectives cannot be timed.": any(
            not rank.collective for rank in summary.ranks
        ),
        "The engine's processes (state, run-queue wait, CPU quota): no samples.": "host" not in summary.tables,
        "GPU clocks and heat: no readings.": not summary.gpus and not gpus_explained,
        "The client's side: `network` ends when the server has sent the last byte.": "server" in summary.observers,
        "Exact percentiles: these are from rollups of whole minutes or hours, within 1%.": summary.from_rollups,
    }
    return [line for line, is_missing in missing.items() if is_missing]
