"""The causes. Where two claim the same time, the earlier one here gets it."""

from laggard.diagnosis.causes import (
    batch_size,
    cold_start,
    cpu_fallback,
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
    prefix_cache_miss,
    proxy_buffering,
    queueing,
    rank_straggler,
    replica_imbalance,
    retry_fallback,
    slow_client,
    zombie_request,
)
from laggard.records.colours import GREY, Look
from laggard.records.verdicts import OWN, UNEXPLAINED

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
    retry_fallback.CAUSE,
    proxy_buffering.CAUSE,
    preemption.CAUSE,
    kv_full.CAUSE,
    prefill_stall.CAUSE,
    queueing.CAUSE,
    batch_size.CAUSE,
    zombie_request.CAUSE,
    replica_imbalance.CAUSE,
    prefix_cache_miss.CAUSE,
    cpu_fallback.CAUSE,
)
BY_NAME = {cause.name: cause for cause in CAUSES}
LOOKS = {cause.name: cause.look for cause in CAUSES} | {OWN: Look(GREY, 0), UNEXPLAINED: Look(GREY, 1)}
