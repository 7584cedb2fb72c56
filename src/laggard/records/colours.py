"""The colours of causes and phases, wherever they are drawn.

Hues are Okabe and Ito's, which stay apart for colour-blind readers. No 23 hues do, so a hue stands for a family of
causes. All are of middle lightness, so they serve on a light theme and on a dark one.
"""

from laggard.records.latency import PHASES
from laggard.records.verdicts import OWN, UNEXPLAINED

BLUE, VERMILION, GREEN, PINK, ORANGE, SKY = "#1F7FC2", "#D55E00", "#009E73", "#CC79A7", "#E6AB00", "#6CC0F0"
GREY = "#9AA0A6"
PHASE_COLOURS = dict(
    zip(PHASES, ("#6B6B6B", PINK, ORANGE, VERMILION, BLUE, "#B8B03A", SKY, "#A8437A", GREEN), strict=True)
)
FAMILIES = {
    VERMILION: ("prefill_stall", "batch_size", "zombie_request"),  # Other requests' work.
    ORANGE: ("queueing", "kv_full", "preemption", "prefix_cache_miss"),  # Room in the engine.
    PINK: ("gc_pause", "host_stall", "cpu_throttling", "noisy_neighbour", "frontend_blocked"),  # The host.
    BLUE: ("rank_straggler", "gpu_throttling", "cpu_fallback"),  # The devices.
    SKY: ("cold_start", "jit_compile"),  # Warming up.
    GREEN: ("slow_client", "replica_imbalance", "retry_fallback", "proxy_buffering"),  # Outside the engine.
    GREY: (OWN, UNEXPLAINED),
}
