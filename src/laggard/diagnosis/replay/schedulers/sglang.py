"""SGLang's scheduler: a step prefills if it can let anyone in, and only otherwise decodes.

It lets a request in if the cache has room for what the running ones are likely to need, and evicts those with the
least output when that was too hopeful. The cache is counted in tokens, whatever the size of its pages.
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
from laggard.records.engines import SGLANG, EngineSettings

_CHUNK, _MOST_PREFILL = SGLANG.flags["token_budget"]
_TOKENS, _NO_OVERLAP = SGLANG.flag("kv_tokens"), SGLANG.flag("no_overlap")
# The share of their allowed output that running requests are expected to use. It sinks with each decode step.
FIRST_SHARE, LAST_OF_FIRST, SINKING_STEPS = 0.7, 0.14, 600
MOST_EXPECTED, AFTER_EVICTION = 4096, 20  # Tokens for each request.


def _limit(settings: EngineSettings, flag: str) -> int:
    return int(value) if (value := settings.by_flag.get(flag, "")).isdecimal() and int(value) else UNLIMITED


def _overlaps(settings: EngineSettings) -> bool:
    return not is_on(settings.value("no_overlap"))


def _caution(settings: EngineSettings) -> float:
    value = settings.value("admission_caution") or ""
    return float(value) if value.replace(".", "", 1).isdecimal() else 1


def _refusal(settings: EngineSettings) -> str | None:
    chunk, page = _limit(settings, _CHUNK), settings.number("kv_block") or 1
    return "{prefill_chunk} must be a multiple of {kv_block}" if chunk < UNLIMITED and chunk % page else None


def _peak(holders: list[tuple[int, int]]) -> int:
    """The most further tokens that requests will hold at once, given each one's tokens to come and tokens held."""
    peak = freed = 0
    for place, (to_come, held) in enumerate(ordered := sorted(each for each in holders if each[0] > 0)):
        peak, freed = max(peak, (to_come + 1) * (len(ordered) - place) - freed), freed + held
    return peak


def _take_back_last_token(stints: Stints, job: int) -> None:
    """One that is under way when its request is evicted is thrown away."""
    at = next(at for at in range(len(stints) - 3, -1, -3) if stints[at] == job)
    stints[at + 2] -= 1
    if stints[at + 2] < stints[at + 1]:
        del stints[at : at + 3]


def _plan(settings: EngineSettings, jobs: Jobs, stints: Stints) -> Plan:
    slots, page = settings.number("slots") or UNLIMITED, settings.number("kv_block") or 1
    chunks, overlaps = _limit(settings, _CHUNK) < UNLIMITED, _overlaps(settings)
    budget = _limit(settings, _CHUNK if chunks else _MOST_PREFILL)  # SGLang raises the second to the first.
    mixes, interval = chunks and is_on(settings.value("mixed_steps")), settings.number("decode_interval") or 0
    first_share = min(FIRST_SHARE * _caution(settings), 1)
    sinking = first_share * (1 - LAST_OF_FIRST) / SINKING_STEPS
    prompt, shared, allowed = jobs.prompt, jobs.shared, jobs.allowed
    is_exact = jobs.is_exact  # Then they are let in by their exact needs.
    expected = allowed if is_exact else [min(tokens, MOST_EXPECTED) for tokens in allowed]
    wanted, computed = prompt.copy(), jobs.cached.copy()  # `computed` stands still while a job decodes.

    queue: deque[int] = deque()
    decoding: dict[int, tuple[int, int]] = {}  # The step in which each one's prefill ended, and `ticks` then.
    ending: dict[int, list[int]] = {}  # By `ticks` after their last step.
    leaving: list[int] = []  # With overlap, they keep their slots and tokens for one step more.
    overrun: list[int] = []  # Those of them that the model stopped, which is heard only after they have run that step.
    chunked: int | None = None
    free, share, is_full, just_decoded = _limit(settings, _TOKENS), first_share, False, False
    promised = context = fresh = step = ticks = resting = 0

    def heard(job: int) -> int:
        """Its output so far, without the token of a step that is still under way."""
        if job not in decoding:
            return wanted[job] - prompt[job] if job not in leaving else jobs.output[job] - 1
        under_way = overlaps and (just_decoded or decoding[job][0] == step - 1)
        return wanted[job] - prompt[job] + 1 + ticks - decoding[job][1] - under_way

    def stop_decoding(job: int, last_step: int) -> None:
        nonlocal context
        since, ticks_then = decoding.pop(job)
        stints.extend((job, since, last_step))
        computed[job] += ticks - ticks_then
        context -= computed[job]

    def room(admitted: list[int], wanted_room: int) -> float:
        """The free tokens that nobody is expected to need. If that is clearly over `wanted_room`, it may say less."""
        running = len(decoding) + len(leaving)
        left = free - mixes * running - sum(page + expected[job] * (job != chunked) for job in admitted)
        if left - promised > wanted_room:
            return left - promised
        to_come = (min(allowed[job] - heard(job), MOST_EXPECTED) for job in (*decoding, *leaving))
        return left - sum(to_come) * (1 if is_exact else share)

    def fits(job: int, admitted: list[int]) -> bool:
        needed = wanted[job] - shared[job] + page
        if not is_exact:
            needed += min(allowed[job] - heard(job), MOST_EXPECTED)
            return needed < room(admitted, needed)
        running = len(decoding) + len(leaving)
        needed += (
            page * len(admitted) + mixes * running + (0 if chunked is None else wanted[chunked] - computed[chunked])
        )
        if needed + promised + running + sum(allowed[each] + 1 for each in (*admitted, job)) < free:
            return True
        holders = (*decoding, *leaving, *admitted, job)
        return needed + _peak([(allowed[it] - heard(it), prompt[it] + heard(it) - shared[it]) for it in holders]) < free

    def evict() -> None:
        nonlocal free, share, promised
        order = sorted([*decoding, *overrun], key=lambda job: (heard(job), -prompt[job]), reverse=True)
        while len(order) > max(free, 1):
            kept = prompt[job := order.pop()] + heard(job)
            if job in overrun:
                overrun.remove(job)
                leaving.remove(job)
            else:
                ending[decoding[job][1] + prompt[job] + jobs.output[job] - wanted[job] - 1].remove(job)
                stop_decoding(job, step - 1)
            if kept <= computed[job]:
                _take_back_last_token(stints, job)
            free, promised = free + computed[job] - shared[job], promised - expected[job]
            wanted[job], computed[job] = kept, shared[job]
            queue.append(job)
        so_far = sum(map(heard, order)) + AFTER_EVICTION * len(order)
        share = min(1, so_far / (sum(allowed[job] for job in order) + 1))

    arrived = yield None
    while True:
        if fresh < arrived:
            queue.extend(range(fresh, arrived))
            fresh = arrived
        if not (decoding or leaving):
            is_full, resting = False, 0
            if not queue and chunked is None:
                arrived, share = (yield None), first_share
                continue
        admitted: list[int] = []
        read, attention, done = 0, 0.0, []
        if resting:
            resting -= 1
        elif chunked is not None or (queue and not is_full):
            running = len(decoding) + len(leaving)
            left = budget - mixes * running
            while left > 0:
                if chunked is not None and not admitted:
                    job, chunked = chunked, None
                    tokens = min(wanted[job] - computed[job], left, int(room([], left)))
                    if tokens <= 0:
                        chunked = job
                        break
                else:
                    if not queue or is_full:
                        break
                    job = queue[0]
                    if running + len(admitted) >= slots or ((running or admitted) and not fits(job, admitted)):
                        is_full = True
                        break
                    tokens = wanted[job] - computed[job]
                    if not chunks and admitted and tokens >= left:
                        break
                    if chunks and tokens > left and (chunked is not None or not (tokens := left // page * page)):
                        break
                    free -= computed[queue.popleft()] - shared[job]
                admitted.append(job)
                read, attention = read + tokens, attention + tokens * (computed[job] + tokens / 2)
                computed[job], free = computed[job] + tokens, free - tokens
                left -= -(-tokens // page) * page
                if computed[job] < wanted[job]:
                    chunked = job
                else:
                    done.append(job)
                is_full = is_full or room(admitted, 0) <= 0

        decodes = attended = 0
        if admitted:
            resting = interval
            is_full = is_full and chunked is None and bool(decoding or leaving) and not mixes
            may_decode = mixes and len(decoding) + len(overrun) <= free
        elif may_decode := len(decoding) + len(overrun) <= free:
            share = max(share - sinking, first_share * LAST_OF_FIRST) if decoding or overrun else share
        elif may_decode := leaving == overrun:
            evict()
            is_full = False
        ended: list[int] = []
        if just_decoded := may_decode and bool(decoding or overrun):
            decodes, attended, ticks = len(decoding), context, ticks + 1
            context, free, ended = context + decodes, free - decodes, ending.pop(ticks, [])
            for job in overrun:
                decodes, attended, free = decodes + 1, attended + computed[job], free - 1
                computed[job] += 1
        for job in done:
            decoding[job] = step, ticks
            context, promised = context + computed[job], promised + expected[job]
            later = prompt[job] + jobs.output[job] - wanted[job] - 1
            (ending.setdefault(ticks + later, []) if later else ended).append(job)
        if ended or leaving:
            for job in ended:
                stop_decoding(job, step)
            gone, leaving = (leaving, ended) if overlaps else (ended, [])
            overrun = [job for job in leaving if jobs.output[job] < allowed[job]]
            for job in gone:
                free, promised, is_full = free + computed[job] - shared[job], promised - expected[job], False
        step += 1
        arrived = yield decodes, attended, len(admitted), read, attention


SCHEDULER = Scheduler(
    "sglang",
    _plan,
    flags={
        SGLANG.flag("slots"): Flag("2048", tried=SLOTS_TRIED),
        _CHUNK: Flag("8192", tried=TOKENS_TRIED),
        SGLANG.flag("mixed_steps"): Flag("false", bool, tried=(0, 1)),
        SGLANG.flag("decode_interval"): Flag("0", least=0, tried=(0, 1, 2, 4, 8)),
        SGLANG.flag("admission_caution"): Flag("1.0", float, least=0),
        _TOKENS: Flag(""),
    },
    refusal=_refusal,
    overlaps=_overlaps,
    overlap_flag=lambda on: {_NO_OVERLAP: str(not on)},
    launches_itself=lambda _settings: True,
    cache_tokens=lambda settings: _limit(settings, _TOKENS),
    cache_flag=lambda _settings, tokens: {_TOKENS: str(tokens)},
)
