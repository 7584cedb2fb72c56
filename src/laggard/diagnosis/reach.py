"""Which causes can explain a miss. A verdict covers a whole request, and an objective may cover one phase of it."""

from laggard.diagnosis.causes import CAUSES

_RETRY, _FRONT_END, _ADMISSION, _RANKS, _DELIVERY, _ROUTER = (
    tuple(cause.name for cause in CAUSES if cause.acts_on == part)
    for part in ("retry", "front_end", "admission", "ranks", "delivery", "routing")
)
_ONLY = {
    "retry": _RETRY,
    "frontend": (*_FRONT_END, *_ROUTER),
    "network": (*_DELIVERY, *_FRONT_END),
    "collective": _RANKS,
    "flow.fallback": _RETRY,
    **{f"flow.{phase}": () for phase in ("input", "context", "route", "finalisation", "unattributed")},
}
_NEVER = {
    "queue": (*_RETRY, *_DELIVERY, *_ROUTER),
    "handover": (*_RETRY, *_DELIVERY),
    **dict.fromkeys(
        ("prefill", "decode", "preprocess", "inference", "postprocess"), (*_RETRY, *_ADMISSION, *_DELIVERY, *_ROUTER)
    ),
    **dict.fromkeys(("tpot", "flow.stream"), (*_RETRY, *_ADMISSION, *_ROUTER)),
}


def can_delay(cause: str, metric: str) -> bool:
    return cause in _ONLY[metric] if metric in _ONLY else cause not in _NEVER.get(metric, ())


def holds_own_work(metric: str) -> bool:
    return metric not in _ONLY and metric != "queue"
