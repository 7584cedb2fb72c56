"""Prefill and decode apart: which leg a request is, and when NIXL has its KV cache on the wire."""

import re
import sys
from time import monotonic_ns
from typing import Any

from laggard.engines.common.hooks import attribute
from laggard.engines.vllm.plugin import plugin
from laggard.records.rows import REMOTE_KV, WIRE
from laggard.records.times import SECOND
from laggard.sdk import Recorder, Request

MAX_TRANSFERS = 500  # Followed at once.
MIN_TOLD_NS = 1_000_000  # A poll follows each start at once, and shows nothing.
_SAMPLE_INDEX = re.compile(r"^\d{1,4}_")  # With n > 1, before the id of each sequence.


def note_leg(request: Request, params: Any, engine_id: str = "") -> None:
    """`params` are its `kv_transfer_params`. Mooncake's and MoRIIO's name the transfer, and NIXL's the prefill leg."""
    if type(params) is not dict:
        return
    if params.get("do_remote_decode"):
        request.leg("prefill", _key(params, engine_id))
    elif params.get("do_remote_prefill"):
        request.leg("decode", _key(params, params.get("remote_request_id")))


def _key(params: dict[str, Any], prefill_id: object) -> str:
    if type(transfer := params.get("transfer_id")) is str and transfer:
        return transfer
    return _SAMPLE_INDEX.sub("", prefill_id) if type(prefill_id) is str else ""


def watch_transfers(recorder: Recorder) -> None:
    """In a worker, once its connector is made. Any other than NIXL's is left alone."""
    outer = attribute(sys.modules.get("vllm.distributed.kv_transfer.kv_transfer_state"), "_KV_CONNECTOR_AGENT")
    for connector in (outer, *getattr(outer, "_connectors", ())):
        nixl = attribute(connector, "connector_worker")
        if all(hasattr(nixl, name) for name in ("_recving_transfers", "_pop_done_transfers", "start_load_kv")):
            transfers = _Transfers(nixl._recving_transfers, recorder)
            plugin.wrap(nixl, "start_load_kv", after=transfers.look)
            plugin.wrap(nixl, "_pop_done_transfers", before=transfers.before_poll, after=transfers.polled)


class _Transfers:
    """A worker polls NIXL once a step, so a transfer is known to be in flight only until the last poll but one."""

    def __init__(self, in_flight: dict[str, Any], recorder: Recorder) -> None:
        self._in_flight, self._recorder = in_flight, recorder
        self._seen: dict[str, list[int]] = {}  # By request: how far it is told, and when it was last in flight.

    def look(self, *_: Any) -> None:
        for name in self._in_flight:
            if name not in self._seen and len(self._seen) < MAX_TRANSFERS:
                self._seen[name] = [monotonic_ns()] * 2

    def before_poll(self, transfers: Any, *_: Any) -> int:
        """A connector that pushes also polls what it sends, on another thread."""
        return monotonic_ns() if self._seen and transfers is self._in_flight else 0

    def polled(self, began_ns: int, *_: Any) -> None:
        for name, times in list(self._seen.items()) if began_ns else ():
            if goes_on := name in self._in_flight:
                times[1] = began_ns
            else:
                del self._seen[name]
            if times[1] - times[0] >= (SECOND if goes_on else MIN_TOLD_NS):
                self._recorder.waited(name, REMOTE_KV, *times, subject=WIRE)
                times[0] = times[1]
