"""A steady number of streams from a real engine, with a client that costs little."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import AsyncIterator

import aiohttp

from lab.engine import Engine
from lab.load import tokens

PROMPT_TOKENS = 16


async def stream(session: aiohttp.ClientSession, engine: Engine, output_tokens: int, begun=lambda: None) -> list[int]:
    """When each piece of one response arrived."""
    body = {"model": engine.model, "prompt": tokens(random.Random(), PROMPT_TOKENS), "max_tokens": output_tokens}
    body |= {"stream": True, "ignore_eos": True, "temperature": 0, "user": "acme"}
    arrived_ns = []
    async with session.post("/v1/completions", data=json.dumps(body)) as reply:
        reply.raise_for_status()
        async for piece in reply.content.iter_any():
            if piece.startswith(b"data: {"):
                if not arrived_ns:
                    begun()
                arrived_ns.append(time.monotonic_ns())
    return arrived_ns


def session_for(engine: Engine) -> aiohttp.ClientSession:
    # vLLM closes an idle connection after 5 s, and the default pool would queue calls past 100.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(engine.api, connector=connector, headers={"Content-Type": "application/json"})


@contextlib.asynccontextmanager
async def streaming(engine: Engine, streams: int, output_tokens: int) -> AsyncIterator[None]:
    """Begins once all are under way. The first responses differ in length, so that requests come and go evenly."""
    waiting, all_begun = set(range(streams)), asyncio.Event()

    async def caller(session: aiohttp.ClientSession, number: int) -> None:
        def begun() -> None:
            waiting.discard(number)
            if not waiting:
                all_begun.set()

        await stream(session, engine, 1 + output_tokens * (number + 1) // streams, begun)
        while True:
            await stream(session, engine, output_tokens)

    async with session_for(engine) as session, asyncio.TaskGroup() as group:
        callers = [group.create_task(caller(session, number)) for number in range(streams)]
        await all_begun.wait()
        yield
        for each in callers:
            each.cancel()
