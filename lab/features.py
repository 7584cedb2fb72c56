"""Scenarios whose fault lies in what is sent: each has its calls, their harmless twins, and its labels."""

import json
import string
from dataclasses import replace
from random import Random

from lab.faults import Plan, Scenario, Window
from lab.load import Call, Result, tokens

ADAPTERS = ("north", "south")
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]


def _with(*calls: Call) -> Plan:
    return lambda background: [*background, *(replace(call, injected=True) for call in calls)]


def _twin(*calls: Call, **changes) -> Plan:
    """They are not marked as injected, so they are scored like any other request."""
    return lambda background: [*background, *(replace(call, **changes) for call in calls)]


def _playing(part: str, results: list[Result]) -> list[Result]:
    return [result for result in results if result.call.part == part]


def _ids(results: list[Result]) -> list[str]:
    return [result.id for result in results]


def _warm(body: dict, output: int = 3) -> Call:
    return Call(0, 16, output, "warm", part="warm-up", body=body)


def _schema(rng: Random, fields: int) -> dict:
    """Three levels deep. A field takes about 0.25 s to compile, if no other has its pattern."""

    def text() -> dict:
        marks = "".join(rng.sample("_.,;:!@#%&=~", 3))
        return {"type": "string", "pattern": f"^[a-zA-Z0-9 {marks}]{{1,{rng.randint(30, 60)}}}$"}

    inner = {}
    for level in range(3):
        own = {f"field_{rng.getrandbits(32):x}": text() for _ in range(level, fields, 3)} | inner
        inner = {"inner": {"type": "object", "properties": own, "required": list(own)}}
    return {"structured_outputs": {"json": inner["inner"]}}


def slow_grammar(rng: Random) -> Scenario:
    """Its twin sends the same schema, which is compiled by then."""
    body = _schema(rng, rng.randint(5, 18))
    call = Call(rng.uniform(1.5, 4), rng.randint(16, 64), rng.randint(4, 12), "dune", part="schema", body=body)

    def label(results: list[Result]) -> list[Window]:
        [sent] = _playing("schema", results)
        when, others = (sent.send_ns, sent.chunk_ns[0]), [each for each in results if not each.call.injected]
        culprit = {"requests": [sent.id]}
        return [
            Window("grammar", ["grammar_compile"], *when, {}, only=[sent.id], metric="ttft"),
            # The compiler's threads take the worker's CPU.
            Window("grammar_neighbours", ["grammar_compile", "noisy_neighbour"], *when, culprit, only=_ids(others)),
        ]

    return Scenario(plan=_with(call), label=label, twin=_twin(call), warm=[_warm(_schema(rng, 0))])


def adapter_wait(rng: Random) -> Scenario:
    """One adapter has the only slot. In the twin, every call uses that adapter."""
    (first, second), at_s, seconds = rng.sample(ADAPTERS, 2), rng.uniform(1.5, 4), rng.uniform(1.5, 5)
    holder = Call(at_s, rng.randint(16, 64), 500, "dune", hang_up_s=seconds, part="holder", body={"model": first})
    arrivals = [at_s + rng.uniform(0.3, 0.7 * seconds) for _ in range(rng.randint(3, 6))]
    waiting = [Call(each, 24, rng.randint(4, 16), "echo", part="waits", body={"model": second}) for each in arrivals]

    def label(results: list[Result]) -> list[Window]:
        [held], ids = _playing("holder", results), _ids(_playing("waits", results))
        culprit = {"requests": [held.id], "subject": second}
        return [Window("adapter", ["lora_load"], held.send_ns, held.done_ns, culprit, only=ids, metric="ttft")]

    twin, warm = _twin(holder, *waiting, body=holder.body), [_warm({"model": name}) for name in (second, first)]
    return Scenario(plan=_with(holder, *waiting), label=label, twin=twin, warm=warm)


def blocked_head(rng: Random, cache_tokens: int) -> Scenario:
    """Short prompts would fit, but the one before them does not. In the twin, it does."""
    share, at_s = rng.uniform(0.24, 0.36), rng.uniform(0.5, 1.5)
    sizes = round(share * cache_tokens), round(0.3 * cache_tokens)
    holder = Call(at_s, *sizes, "dune", hang_up_s=rng.uniform(4.5, 7), part="holder")
    head = Call(at_s + 1.5, round((rng.uniform(1.03, 1.1) - share) * cache_tokens), 2, "echo", part="head")

    def label(results: list[Result]) -> list[Window]:
        [held], [blocked] = _playing("holder", results), _playing("head", results)
        prefill = held.done_ns, blocked.chunk_ns[0]
        return [
            Window("blocked_head", ["kv_full"], blocked.send_ns, blocked.done_ns, {"requests": [blocked.id, held.id]}),
            Window("long_prefill", ["prefill_stall"], *prefill, {"requests": [blocked.id]}),
        ]

    twin = _twin(holder, replace(head, prompt_tokens=round(0.05 * cache_tokens)))
    return Scenario(plan=_with(holder, head), label=label, twin=twin, busy_cache=False)


def _while_it_lives(cause: str, part: str):
    def label(results: list[Result]) -> list[Window]:
        return [Window(cause, [cause], r.send_ns, r.done_ns, {"requests": [r.id]}) for r in _playing(part, results)]

    return label


def first_use(rng: Random) -> Scenario:
    """vLLM compiles a kernel when a request first asks for logprobs. Its twin is the second to ask."""
    call = Call(rng.uniform(2, 5), 24, 1, "dune", part="first", body={"logprobs": rng.randint(1, 20)})
    return Scenario(plan=_with(call), label=_while_it_lives("jit_compile", "first"), twin=_twin(call), once=True)


def costly_sampling(rng: Random) -> Scenario:
    """Its twin has as many sequences, plainly sampled."""
    plain = {"n": rng.randint(4, 8), "temperature": 1}
    costly = plain | {"logprobs": rng.randint(5, 20), "top_p": 0.9}
    costly |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    call = Call(rng.uniform(1.5, 4), 16, 80, "dune", hang_up_s=rng.uniform(2.5, 5), part="costly", body=costly)
    label, warm = _while_it_lives("sampling_cost", "costly"), [_warm(costly | {"n": 1}), _warm(costly)]
    return Scenario(plan=_with(call), label=label, twin=_twin(call, body=plain), warm=warm)


def _held_back(results: list[Result]) -> list[Window]:
    return [
        Window("buffering", ["output_buffering"], each.send_ns, each.done_ns, {}, only=[each.id], metric="gap")
        for each in _playing("held", results)
    ]


def _spread(rng: Random, count: int) -> list[float]:
    return [rng.uniform(0.5, 8) for _ in range(count)]


def stream_interval(rng: Random) -> Scenario:
    """The field does for one request what --stream-interval does for all, so it needs no engine of its own."""
    every = rng.randint(20, 60)
    calls = [
        Call(at_s, 24, round(every * rng.uniform(1.5, 2.5)), "dune", part="held", body={"stream_interval": every})
        for at_s in _spread(rng, rng.randint(3, 5))
    ]
    return Scenario(plan=_with(*calls), label=_held_back, twin=_twin(*calls, body={}))


def tool_parser(rng: Random) -> Scenario:
    """Hermes's parser sends nothing of a call until it has its name, which comes last here. The twin calls no tool."""

    def saying(text: str) -> dict:
        body = {"messages": [{"role": "user", "content": "Note this number."}], "tools": TOOLS, "tool_choice": "auto"}
        return body | {"structured_outputs": {"choice": [f"Here it is. {text}"]}, "ignore_eos": False}

    digits = "".join(rng.choices(string.digits, k=rng.randint(20, 80)))  # Each is a token.
    text = json.dumps({"arguments": {"number": digits}, "name": "note"})
    held, plain = saying(f"<tool_call>{text}</tool_call>"), saying(text)
    calls = [Call(at_s, 0, 200, "dune", part="held", body=held) for at_s in _spread(rng, rng.randint(3, 5))]
    warm = [_warm(held), _warm(plain)]
    return Scenario(plan=_with(*calls), label=_held_back, twin=_twin(*calls, body=plain), warm=warm)


def _in_turn(calls: list[Call]) -> list[Call]:
    return [replace(call, group=number % 2) for number, call in enumerate(calls, 1)]


def imbalance(rng: Random, slots: int) -> Scenario:
    """One tenant's long calls all go to the first engine, and take its slots. In the twin they go to both."""
    at_s, seconds = rng.uniform(3, 5), rng.uniform(2.5, 4.5)
    sticky = [Call(at_s + 0.02 * n, 16, 140, "dune", hang_up_s=seconds, part="sticky", group=0) for n in range(slots)]

    def label(results: list[Result]) -> list[Window]:
        long, ids = _playing("sticky", results), [r.id for r in results if r.call.group == 0 and not r.call.injected]
        # The first few to end make room again.
        when = long[0].send_ns, sorted(each.done_ns for each in long)[len(long) // 2]
        return [Window("imbalance", ["replica_imbalance"], *when, {"ranks": [0]}, only=ids)]

    return Scenario(
        plan=lambda background: _with(*sticky)(_in_turn(background)),
        label=label,
        twin=lambda background: _in_turn(background) + _in_turn(sticky),
    )


def falling_acceptance(rng: Random, seconds: float) -> Scenario:
    """Greedy text repeats itself, so drafts are right. Text drawn from a few tokens has drafts too, mostly wrong."""
    from_s, alphabet = rng.uniform(0.4, 0.6) * seconds, tokens(rng, rng.randint(6, 20))

    def drawn(prompt_tokens: int) -> dict:
        return {"prompt": rng.choices(alphabet, k=prompt_tokens), "allowed_token_ids": alphabet, "temperature": 1}

    def plan(calls: list[Call]) -> list[Call]:
        return [replace(c, part="drawn", body=drawn(c.prompt_tokens)) if c.at_s > from_s else c for c in calls]

    def label(results: list[Result]) -> list[Window]:
        hard = _playing("drawn", results)
        when = hard[0].send_ns, max(each.done_ns for each in hard)
        return [Window("speculation", ["speculation_miss"], *when, {}, only=_ids(hard))]

    return Scenario(plan=plan, label=label, warm=[_warm(drawn(16), output=16)])
