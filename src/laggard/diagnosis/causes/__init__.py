"""The causes. Where two claim the same time, the earlier one here gets it."""

from laggard.diagnosis.causes import (
    batch_size,
    cold_start,
    cpu_throttling,
    frontend_blocked,
    gc_pause,
    gpu_throttling,
    host_stall,
    jit_compile,
    kv_full,
    noisy_neighbour,
    preemption,
    prefill_stall,
    queueing,
    rank_straggler,
    slow_client,
)

CAUSES = (
    gc_pause.CAUSE,
    jit_compile.CAUSE,
    cpu_throttling.CAUSE,
    noisy_neighbour.CAUSE,
    host_stall.CAUSE,
    rank_straggler.CAUSE,
    gpu_throttling.CAUSE,
    cold_start.CAUSE,
    frontend_blocked.CAUSE,
    slow_client.CAUSE,
    preemption.CAUSE,
    kv_full.CAUSE,
    prefill_stall.CAUSE,
    queueing.CAUSE,
    batch_size.CAUSE,
)
BY_NAME = {cause.name: cause for cause in CAUSES}
