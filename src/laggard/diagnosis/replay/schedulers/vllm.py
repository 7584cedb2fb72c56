"""vLLM's scheduler: the running go first, and then the queue in order, while slots, tokens and blocks last.

A request is let in only once those before it have all the tokens that they want, so every decode runs in every step.
Decodes are therefore kept as sums, and a step costs the same to plan however many of them it has.
"""

from collections import deque

from laggard.diagnosis.replay.schedulers.base import (
    SLOTS_TRIED,
    TOKENS_TRIED,
    UNLIMITED,
    Flag,
    Jobs,
    Plan,
    Scheduler,
    Stints,
    is_on,
)
from laggard.records.engines import VLLM, EngineSettings

BLOCK_TOKENS, MAX_BLOCK_TOKENS = 16, 2**16
_BLOCKS, _ASYNC = VLLM.flag("kv_blocks"), VLLM.flag("async_scheduling")


def _block(settings: EngineSettings) -> int:
    return min(settings.number("kv_block") or BLOCK_TOKENS, MAX_BLOCK_TOKENS)


def _cache_tokens(settings: EngineSettings) -> int:
    blocks = settings.number("kv_blocks")
    return (blocks - 1) * _block(settings) if blocks else UNLIMITED  # One block is never given out.


def _overlaps(settings: EngineSettings) -> bool:
    return is_on(settings.value("async_scheduling"), default=True)


def _refusal(settings: EngineSettings) -> str | None:
    budget, length = settings.number("token_budget") or UNLIMITED, settings.number("max_length")
    if budget < (settings.number("slots") or 0):
        return "{token_budget} must be at least {slots}"
    if length and budget < length and not is_on(settings.value("chunked_prefill"), default=True):
        return "without chunked prefill, {token_budget} must be at least {max_length}"
    if length and (settings.number("prefill_chunk") or 0) > length:
        return "{prefill_chunk} must be at most {max_length}"
    return None


def _plan(settings: EngineSettings, jobs: Jobs, stints: Stints) -> Plan:
    slots, budget = settings.number("slots") or UNLIMITED, settings.number("token_budget") or UNLIMITED
    threshold, overlaps = settings.number("prefill_chunk") or UNLIMITED, _overlaps(settings)
    chunks, whole_must_fit, caches = (
        is_on(settings.value(name), default=True)
        for name in ("chunked_prefill", "whole_prompt_must_fit", "prefix_caching")
    )
    block, width = _block(settings), 1 + jobs.drafts
    free = _cache_tokens(settings) // block
    # Freed blocks stay cached until they are given out again: first the `spare` ones, which were not full, and then the
    # others in the order in which they were freed, a job's last first. `reused` counts those.
    spare = reused = 0
    shared = [tokens // block for tokens in jobs.shared]
    wanted, computed = jobs.prompt.copy(), jobs.cached.copy()  # `computed` stands still while a job decodes.
    total = [prompt + output for prompt, output in zip(jobs.prompt, jobs.output, strict=True)]

    running: dict[int, None] = {}  # In the order in which they were let in.
    prefilling: list[int] = []
    decoding: dict[int, int] = {}  # The step in which each one's prefill ended.
    ending: dict[int, list[int]] = {}  # By their last step.
    leaving: list[int] = []  # With overlap, they keep their slots and blocks for one step more.
    overrun: list[int] = []  # Those of them that the model stopped, which is heard only after they have run that step.
    evicted: deque[tuple[int, int]] = deque()  # Each with the value of `reused` at which its last cached block is lost.
    at_an_edge = [0] * block  # The decodes that need a new block, by the step's number modulo the block.
    context = fresh = step = 0

    def held(job: int, tokens: int) -> int:
        return -(-tokens // block) - shared[job]

    def give(blocks: int) -> None:
        nonlocal free, spare, reused
        free, spare = free - blocks, spare - blocks
        if spare < 0:
            spare, reused = 0, reused - spare

    def take_back(job: int, known: int) -> None:
        """`known` of its tokens are no longer under way, and so can be cached."""
        nonlocal free, spare
        free += held(job, computed[job])
        spare += held(job, computed[job]) - held(job, known // block * block)

    def stop_decoding(job: int, last_step: int) -> int:
        """Returns its computed tokens."""
        nonlocal context
        since = decoding.pop(job)
        stints.extend((job, since, last_step))
        at_an_edge[(since + 1 - computed[job]) % block] -= 1
        computed[job] += last_step - since
        context -= computed[job]
        return computed[job]

    def evict_newest() -> None:
        job, _ = running.popitem()
        under_way = overlaps and job in decoding and decoding[job] < step - 1
        if job in decoding:
            ending[decoding[job] + total[job] - wanted[job] - 1].remove(job)
            wanted[job] = stop_decoding(job, step - 1) + 1
        take_back(job, computed[job] - under_way)
        computed[job] -= under_way
        if job in leaving:
            leaving.remove(job)
            overrun[:] = [each for each in overrun if each != job]
        else:
            evicted.appendleft((job, reused + free - spare))
            if job in prefilling:
                prefilling.remove(job)

    def make_room(chunk: int) -> bool:
        """Gives out this step's blocks in turn. Returns whether anyone was evicted."""
        before, left = len(running), budget - (len(decoding) + len(overrun)) * width
        for job in list(running):
            if job not in running or (job in leaving and job not in overrun):
                continue
            has, tokens = computed[job], 1
            if job in decoding:
                has += step - 1 - decoding[job]
            elif job not in overrun:
                left -= (tokens := max(0, min(wanted[job] - has, chunk, left)))
            needed = held(job, has + tokens) - held(job, has)
            while needed > free and job in running:
                evict_newest()
            if job in running:
                give(needed)
        return len(running) < before

    arrived = yield None
    while True:
        present = len(running) + len(evicted) + arrived - fresh
        if not present:
            arrived = yield None
            continue
        chunk = threshold if present > 1 else UNLIMITED
        needed, left, may_admit = at_an_edge[step % block], budget - len(decoding) * width, True
        for job in overrun:
            needed, left = needed + (computed[job] % block == 0), left - width
        for job in prefilling:
            left -= (tokens := max(0, min(wanted[job] - computed[job], chunk, left)))
            needed += held(job, computed[job] + tokens) - held(job, computed[job])
        if needed > free:
            may_admit = not make_room(chunk)
        elif needed:
            give(needed)
        decodes, attended, prefills, read, attention = len(decoding), context, 0, 0, 0.0
        context += decodes
        ended = ending.pop(step, [])
        for job in overrun:
            decodes, attended, computed[job] = decodes + 1, attended + computed[job], computed[job] + 1

        if prefilling or (may_admit and (evicted or fresh < arrived) and len(running) < slots):
            left, going_on, prefilling = budget - decodes * width, prefilling[::-1], []
            while left > 0:
                if going_on:
                    job = going_on.pop()
                    tokens = min(wanted[job] - (has := computed[job]), chunk, left)
                elif may_admit and (evicted or fresh < arrived) and len(running) < slots:
                    job, has = fresh, 0
                    if evicted:
                        job, lost_at = evicted[0]
                        kept = min(computed[job] // block, shared[job] + lost_at - reused)
                        has = max(shared[job], kept * caches) * block
                    else:
                        has = computed[job]
                    tokens = min(wanted[job] - has, chunk)
                    if tokens > left and not chunks and running:
                        break
                    needed = held(job, has + (tokens := min(tokens, left)))
                    if (held(job, wanted[job]) if whole_must_fit else needed) > free:
                        break
                    if evicted:
                        evicted.popleft()
                        free, needed = free - held(job, has), needed - held(job, has)
                    else:
                        fresh += 1
                    give(needed)
                    running[job] = None
                else:
                    break
                computed[job], left = has + tokens, left - tokens
                prefills, read, attention = prefills + 1, read + tokens, attention + tokens * (has + tokens / 2)
                if has + tokens < wanted[job]:
                    prefilling.append(job)
                    continue
                decoding[job] = step
                context += computed[job]
                at_an_edge[(step + 1 - computed[job]) % block] += 1
                later = total[job] - wanted[job] - 1
                (ending.setdefault(step + later, []) if later else ended).append(job)
            prefilling += going_on[::-1]

        if ended or leaving:
            for job in ended:
                stop_decoding(job, step)
            gone, leaving = (leaving, ended) if overlaps else (ended, [])
            overrun = [job for job in leaving if jobs.output[job] < jobs.allowed[job]]
            for job in gone:
                del running[job]
                take_back(job, computed[job])
        step += 1
        arrived = yield decodes, attended, prefills, read, attention


SCHEDULER = Scheduler(
    "vllm",
    _plan,
    flags={
        VLLM.flag("slots"): Flag("256", tried=SLOTS_TRIED),
        VLLM.flag("token_budget"): Flag("2048", tried=TOKENS_TRIED),
        VLLM.flag("prefill_chunk"): Flag("0", least=0, tried=(0, *TOKENS_TRIED)),
        VLLM.flag("chunked_prefill"): Flag("true", bool, tried=(1,)),
        _BLOCKS: Flag("", least=2),
    },
    refusal=_refusal,
    overlaps=_overlaps,
    overlap_flag=lambda on: {_ASYNC: str(on)},
    launches_itself=lambda settings: is_on(settings.value("in_process_worker")),
    cache_tokens=_cache_tokens,
    cache_flag=lambda settings, tokens: {_BLOCKS: str(tokens // _block(settings) + 1)},
)
