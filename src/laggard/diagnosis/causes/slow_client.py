"""Its output was ready and was not taken. Silent when it was the front end or a gateway that was late."""

from laggard.diagnosis.cause import Cause, Delivery
from laggard.records.colours import OUTSIDE, Look
from laggard.records.verdicts import Basis, Culprit

SERVING_OTHERS = 0.5  # No silence was longer than this share of the delay.


def _delays(delivery: Delivery) -> tuple[Culprit, Basis] | None:
    request = delivery.request
    culprit: Culprit = {"request": request.id, "tenant": request.tenant or None}
    if "proxy" in request.sources:
        # A gateway that holds an answer leaves the same times as a slow client. Only the proxy's wait tells them apart.
        return (culprit, "measured") if (request.client_wait_ns or 0) >= delivery.ns / 2 else None
    if request.frontend_done_ns is None or request.last_token_ns is None:
        return None
    if request.end_ns - request.frontend_done_ns < delivery.ns / 2:
        return None  # It was the front end that was late, or the client caught up and nothing shows which.
    # Between the server's end and a client's own, any hop may have held it.
    return culprit, "measured" if request.observer == "server" and delivery.silence <= SERVING_OTHERS else "inferred"


CAUSE = Cause(
    name="slow_client",
    look=Look(OUTSIDE, 0),
    acts_on="delivery",
    title="a client that reads slowly",
    story="Its output was ready {time} before its client had taken it",
    advice="The engine is not at fault. Check that client's read loop, its connection pool and any proxy before it.",
    delays=_delays,
)
