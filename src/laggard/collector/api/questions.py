"""Answers the API's questions from the store, a few at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from aiohttp import web

from laggard.alerts.alerter import Snapshot
from laggard.collector.api.routes import QUESTIONS
from laggard.collector.otlp import BUSY
from laggard.runtime.config.settings import Settings
from laggard.store.database import Database

READERS = 4
MAX_QUESTIONS = 32  # Being answered, or waiting to be.


class Questions:
    def __init__(self, settings: Settings, database: Database, alerts: Snapshot) -> None:
        self._settings, self._database, self._alerts = settings, database, alerts
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._questions = 0

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/alerts", self._answer_alerts),
            web.get(f"/api/v1/{{question:{'|'.join(QUESTIONS)}}}", self._answer),
        ]

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)

    async def _answer_alerts(self, request: web.Request) -> web.Response:
        if not self._settings.evaluates:  # Then they are read from the store.
            return await self._answer_in_turn(request, self._alerts)
        return web.Response(body=msgspec.json.encode(self._alerts()), content_type="application/json")

    async def _answer(self, request: web.Request) -> web.Response:
        question = QUESTIONS[request.match_info["question"]]
        return await self._answer_in_turn(request, partial(question, self._database, request.query))

    async def _answer_in_turn(self, request: web.Request, ask: Callable[[], object]) -> web.Response:
        def answer() -> bytes:
            gone = request.transport is None  # It gave up while it waited.
            return b"" if gone else msgspec.json.encode(ask())

        if self._questions >= MAX_QUESTIONS:
            raise web.HTTPServiceUnavailable(text=BUSY, headers={"Retry-After": "1"})
        self._questions += 1
        try:
            body = await asyncio.wrap_future(self._readers.submit(answer))
        finally:
            self._questions -= 1
        return web.Response(body=body, content_type="application/json")
