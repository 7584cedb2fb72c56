"""It waited for KV that a connector was fetching. Silent for the others, who run meanwhile."""

from laggard.diagnosis.cause import Cause
from laggard.records.colours import ROOM, Look
from laggard.records.rows import REMOTE_KV

CAUSE = Cause(
    name="kv_transfer",
    look=Look(ROOM, 5),
    title="a KV cache transfer",
    story="It waited {time} for a connector to fetch its KV cache",
    advice="Check the link to the prefill replica or the KV store, and that the connector uses RDMA. "
    "Warm up each pair of replicas.",
    acts_on="admission",
    own_wait=REMOTE_KV,
)
