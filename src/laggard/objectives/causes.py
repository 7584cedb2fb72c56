"""Which causes can explain a miss. A verdict covers a whole request, and an objective may cover one phase of it."""

from laggard.records.verdicts import STRAGGLER_CAUSES, WAIT_CAUSES

_DELIVERY = ("slow_client", "proxy_buffering")
_FRONT_END = ("frontend_blocked", "gc_pause")
_ONLY = {
    "retry": ("retry_fallback",),
    "frontend": _FRONT_END,
    "network": (*_DELIVERY, *_FRONT_END),
    "collective": STRAGGLER_CAUSES,
    "flow.fallback": ("retry_fallback",),
    **{f"flow.{phase}": () for phase in ("input", "context", "route", "finalisation", "unattributed")},
}
_NEVER = {
    "queue": ("retry_fallback", *_DELIVERY),
    **dict.fromkeys(
        ("prefill", "decode", "preprocess", "inference", "postprocess"), ("retry_fallback", *WAIT_CAUSES, *_DELIVERY)
    ),
    **dict.fromkeys(("tpot", "flow.stream"), ("retry_fallback", *WAIT_CAUSES)),
}


def can_delay(cause: str, metric: str) -> bool:
    return cause in _ONLY[metric] if metric in _ONLY else cause not in _NEVER.get(metric, ())


def holds_own_work(metric: str) -> bool:
    return metric not in _ONLY and metric != "queue"
