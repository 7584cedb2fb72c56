"""A kernel was compiled during a step. Silent for compiling at start-up, when nobody waits."""

from laggard.diagnosis.cause import Cause, timed_pauses
from laggard.records.colours import WARMING_UP, Look

CAUSE = Cause(
    name="jit_compile",
    look=Look(WARMING_UP, 1),
    title="a kernel being compiled",
    story="It stood still for {time} while {who} compiled a kernel",
    advice="Warm each replica up with real shapes and sampling options, and keep {compile_cache} across restarts.",
    holds=lambda timeline: timed_pauses(timeline, timeline.evidence.pauses("compile")),
)
