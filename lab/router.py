"""A router for prefill and decode apart that gives the two legs no id or trace in common.

python -m lab.router PORT PREFILL_URL DECODE_URL

It holds a call for the `between_legs_s` of its body.
"""

import asyncio
import sys
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

SESSION = web.AppKey("session", aiohttp.ClientSession)


def router(prefill_url: str, decode_url: str) -> web.Application:
    async def connections(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2)) as app[SESSION]:
            yield

    async def serve(request: web.Request) -> web.StreamResponse:
        body, session = await request.json(), request.app[SESSION]
        dawdle_s = body.pop("between_legs_s", 0)
        first = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        async with session.post(prefill_url + request.path, json=first) as reply:
            if not reply.ok:
                return web.Response(status=reply.status, body=await reply.read())
            body["kv_transfer_params"] = (await reply.json())["kv_transfer_params"]
        await asyncio.sleep(dawdle_s)
        async with session.post(decode_url + request.path, json=body) as reply:
            answer = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await answer.prepare(request)
            async for data in reply.content.iter_any():
                await answer.write(data)
        return answer

    async def healthy(_request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.cleanup_ctx.append(connections)
    app.add_routes([web.get("/health", healthy), web.post("/v1/{route:.+}", serve)])
    return app


if __name__ == "__main__":
    port, *urls = sys.argv[1:]
    web.run_app(router(*urls), host="127.0.0.1", port=int(port), handler_cancellation=True, print=None)
