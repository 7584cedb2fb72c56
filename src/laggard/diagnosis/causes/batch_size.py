"""What the other members added to its steps or its one batch, by the learned cost. Never more than that explains."""

from collections.abc import Iterator

from laggard.diagnosis.cause import NO_TOKENS, Breakdown, Cause, Finder, Found, from_segment
from laggard.diagnosis.inferred.model_queues import ModelQueues
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.cost import option_terms
from laggard.diagnosis.model.options import Option
from laggard.diagnosis.model.shares import MAX_CULPRITS, BlameBy, request_culprit
from laggard.diagnosis.remedies import Either, Remedy
from laggard.records.colours import OTHER_REQUESTS, Look


def _infers(traffic: Traffic) -> Finder:
    queues = ModelQueues(traffic)

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        if not (queue := queues.of(request)):
            return
        others = [each for each in queue.batch_of(request) if each.id != request.id or each.end_ns != request.end_ns]
        for segment in breakdown.segments:
            if segment.kind == "whole" and (ns := min(segment.spare_ns, queue.added_ns(len(others) + 1))) > 0:
                each_ns = ns / len(others)
                named = [(request_culprit(other, each_ns), each_ns) for other in others[:MAX_CULPRITS]]
                yield from from_segment(segment, [*named, ({}, ns - each_ns * len(named))])

    return find


CAUSE = Cause(
    name="batch_size",
    look=Look(OTHER_REQUESTS, 1),
    title="large batches",
    story="It lost {time} to sharing its steps with {who}",
    advice=Either(Remedy("lower {slots} to trade throughput for quicker steps", lowers="slots"), "add replicas"),
    advice_on={
        "triton": Either(
            Remedy("lower {slots} in the model's config.pbtxt for quicker batches", lowers="slots"),
            "raise the count of instances in {instances} if the hardware has room",
            "add replicas",
        ),
        NO_TOKENS: Either(
            Remedy("lower {slots} to trade throughput for quicker batches", lowers="slots"), "add replicas"
        ),
    },
    follows="load",
    infers=_infers,
    in_batch=lambda work: work.others_decode_ns,
    cost_terms=option_terms(Option.RANDOM, Option.ADAPTER),  # These are ordinary decoding.
    blames=BlameBy.DECODE,
)
