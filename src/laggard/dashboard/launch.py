"""Serves Streamlit behind the gate, with defaults that are safe beside a production engine."""

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import streamlit as st
import uvicorn
from streamlit import net_util
from streamlit.web import bootstrap

from laggard.dashboard import source
from laggard.dashboard.gate import Gate
from laggard.records.colours import BLUE, SKY
from laggard.runtime.access import server_identity
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import IDLE_S, ConnectionLimiter, listen

MAX_MESSAGE_BYTES = 16 << 20  # From a browser.

log = logging.getLogger(__name__)


def run_dashboard(settings: Settings, stop: threading.Event, ready: Callable[[], None]) -> None:
    source.collector = source.Collector(settings)
    with listen(settings.host, settings.dashboard_port, "--dashboard-port") as listener:
        limiter = ConnectionLimiter(listener, server_identity(settings))
        config = uvicorn.Config(
            Gate(_streamlit(settings), settings, limiter),
            port=settings.dashboard_port,
            http="h11",  # The other parser has no limit on a request's head.
            lifespan="on",
            proxy_headers=False,  # Or a guesser could name another address for each guess.
            server_header=False,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_keep_alive=int(IDLE_S),
            timeout_graceful_shutdown=3,
            log_level="error",
            access_log=False,
            use_colors=False,
        )
        asyncio.run(_serve(uvicorn.Server(config), limiter, stop, ready))


async def _serve(
    server: uvicorn.Server, limiter: ConnectionLimiter, stop: threading.Event, ready: Callable[[], None]
) -> None:
    serving = asyncio.create_task(server.serve(sockets=[]))  # The limiter brings the connections.
    while not (server.started or serving.done()):
        await asyncio.sleep(0.02)
    if server.started:
        protocol: Callable[..., asyncio.Protocol] = server.config.http_protocol_class
        shared = {"config": server.config, "server_state": server.server_state, "app_state": server.lifespan.state}
        async with limiter.open(partial(protocol, **shared)):
            log.info("listening on port %d", server.config.port)
            ready()
            while not (stop.is_set() or server.should_exit):
                await asyncio.sleep(0.1)
    server.should_exit = True
    await serving


def _streamlit(settings: Settings) -> st.App:
    app = st.App(Path(__file__).with_name("app.py"))
    # Streamlit asks an outside service for this machine's address when a page of another origin connects.
    vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
    options = {
        "server.address": settings.host,
        "server.port": settings.dashboard_port,
        "server.corsAllowedOrigins": [settings.public_dashboard_url],
        "server.maxUploadSize": 1,  # No page takes a file.
        "server.headless": True,
        "server.fileWatcherType": "none",
        "browser.serverAddress": settings.host,
        "browser.gatherUsageStats": False,
        "client.showErrorDetails": "none",
        "client.showErrorLinks": False,
        "client.toolbarMode": "minimal",
        "client.disableDataExport": True,  # A spreadsheet would run a tenant named "=…" as a formula.
        "runner.magicEnabled": False,
        "global.developmentMode": False,
        "logger.level": "warning",
        "logger.enableRich": False,
        "logger.hideWelcomeMessage": True,
        # One for each, since a theme without both no longer follows the system's light or dark.
        "theme.light.primaryColor": BLUE,
        "theme.dark.primaryColor": SKY,
    }
    bootstrap.load_config_options(options)
    return app
