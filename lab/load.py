"""Open-loop load: each call goes out at its planned time, whatever became of the others."""

import asyncio
import json
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp

from lab.engine import Engine

TENANTS = ("acme", "birch", "cobalt")


@dataclass(frozen=True)
class Call:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str
    hang_up_after: int | None = None  # Chunks.
    stop_reading_s: float = 0  # After the first chunk.
    injected: bool = False


@dataclass
class Result:
    call: Call
    id: str
    send_ns: int
    done_ns: int = 0
    chunk_ns: list[int] = field(default_factory=list)
    not_reading_ns: tuple[int, int] | None = None

    @property
    def e2e_ms(self) -> float:
        return (self.done_ns - self.send_ns) / 1e6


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
        return await asyncio.gather(*(_send(session, engine.model, call, began) for call in calls))


async def _send(session: aiohttp.ClientSession, model: str, call: Call, began: float) -> Result:
    # Fresh tokens each time, or a replay would hit the prefix cache.
    prompt = [random.randrange(1000, 8000) for _ in range(call.prompt_tokens)]
    body = {"model": model, "prompt": prompt, "max_tokens": call.output_tokens, "user": call.tenant}
    data = json.dumps(body | {"stream": True, "ignore_eos": True, "temperature": 0})
    name = random.randbytes(6).hex()
    await asyncio.sleep(began + call.at_s - time.monotonic())
    result = Result(call, f"cmpl-{name}", time.time_ns())
    headers = {"X-Request-Id": name, "Content-Type": "application/json"}
    async with session.post("/v1/completions", data=data, headers=headers) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                result.chunk_ns.append(time.time_ns())
            if call.stop_reading_s and result.chunk_ns and not result.not_reading_ns:
                await asyncio.sleep(call.stop_reading_s)
                result.not_reading_ns = result.chunk_ns[0], time.time_ns()
            if len(result.chunk_ns) == call.hang_up_after:
                response.close()
                break
    result.done_ns = time.time_ns()
    return result
