"""Open-loop load: each call goes out at its planned time, whatever became of the others."""

import asyncio
import json
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp

from lab.engine import Engine

TENANTS = ("acme", "birch", "cobalt")


@dataclass(frozen=True)
class Call:
    """It equals its counterpart in a replay without the fault, so what a fault may change is not compared."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str
    hang_up_after: int | None = None  # Chunks.
    stop_reading_s: float = 0  # After the first chunk.
    hang_up_s: float = math.inf  # At the first chunk after this long, so it lasts as long on any machine.
    injected: bool = field(default=False, compare=False)
    part: str = field(default="", compare=False)  # In its scenario.
    body: dict = field(default_factory=dict, compare=False)  # Over the defaults. With `messages`, it is a chat.
    group: int | None = field(default=None, compare=False)  # The data-parallel engine that it must go to.
    delay_s: float = field(default=0, compare=False)


@dataclass
class Result:
    call: Call
    id: str
    send_ns: int
    done_ns: int = 0
    chunk_ns: list[int] = field(default_factory=list)
    not_reading_ns: tuple[int, int] | None = None
    hung_up: bool = False
    error: str = ""

    @property
    def e2e_ms(self) -> float:
        return (self.done_ns - self.send_ns) / 1e6

    def ms(self, metric: str) -> float:
        if metric == "ttft":
            return (self.chunk_ns[0] - self.send_ns) / 1e6
        if metric == "gap":
            return max((after - before for before, after in pairwise(self.chunk_ns)), default=0) / 1e6
        return self.e2e_ms


def tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(1000, 8000) for _ in range(count)]


def poisson(
    seed: int, rate: float, seconds: float, prompt: float = 24, output: float = 12, sigma: float = 0.5
) -> list[Call]:
    """Lengths are log-normal about these medians."""
    rng, calls, at_s = random.Random(seed), [], 0.0
    while (at_s := at_s + rng.expovariate(rate)) < seconds:
        lengths = (
            min(round(8 * median), max(2, round(rng.lognormvariate(math.log(median), sigma))))
            for median in (prompt, output)
        )
        calls.append(Call(at_s, *lengths, rng.choice(TENANTS)))
    return calls


async def play(engine: Engine, calls: Sequence[Call]) -> list[Result]:
    # vLLM closes an idle connection after 5 s, and the default pool would queue calls past 100.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(engine.api, connector=connector) as session:
        began = time.monotonic()
        return await asyncio.gather(*(_send(session, engine, call, began) for call in calls))


async def _send(session: aiohttp.ClientSession, engine: Engine, call: Call, began: float) -> Result:
    chat = "messages" in call.body
    # Fresh tokens each time, or a replay would hit the prefix cache.
    body = {} if chat else {"prompt": tokens(random.Random(), call.prompt_tokens)}
    body |= {"model": engine.model, "max_tokens": call.output_tokens, "user": call.tenant}
    name = random.randbytes(6).hex()
    request_id = f"{'chatcmpl' if chat else 'cmpl'}-{name}"
    if key := getattr(engine, "id_key", None):  # For an engine that ignores the header.
        body[key] = request_id
    data = json.dumps(body | {"stream": True, "ignore_eos": True, "temperature": 0} | call.body)
    headers = {"X-Request-Id": name, "Content-Type": "application/json"}
    if call.group is not None:
        headers["X-data-parallel-rank"] = str(call.group)
    await asyncio.sleep(began + call.at_s + call.delay_s - time.monotonic())
    result = Result(call, request_id, time.time_ns())
    async with session.post("/v1/chat/completions" if chat else "/v1/completions", data=data, headers=headers) as reply:
        async for line in reply.content:
            if not reply.ok or line.startswith(b'data: {"error"'):
                result.error += line.decode(errors="replace")
            elif line.startswith(b"data: {") and b'"role":' not in line:  # A chat opens with an empty chunk.
                result.chunk_ns.append(time.time_ns())
                if engine.renames_calls and len(result.chunk_ns) == 1:
                    result.id = json.loads(line.removeprefix(b"data: "))["id"]
            if call.stop_reading_s and result.chunk_ns and not result.not_reading_ns:
                await asyncio.sleep(call.stop_reading_s)
                result.not_reading_ns = result.chunk_ns[0], time.time_ns()
            if len(result.chunk_ns) == call.hang_up_after or time.time_ns() - result.send_ns > call.hang_up_s * 1e9:
                result.hung_up = True
                reply.close()
                break
    result.done_ns = time.time_ns()
    return result
