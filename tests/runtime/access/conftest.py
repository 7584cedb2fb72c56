import asyncio
import http.client
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from aiohttp import web

from laggard.collector.api.routes import Questions
from laggard.collector.api.server import Server
from laggard.collector.otlp import Receiver, grpc_server
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import listen
from tests.support.credentials import Credentials


@pytest.fixture
def credentials(tmp_path):
    return Credentials(tmp_path)


@pytest.fixture
def serve():
    """Starts the collector's two servers in this process. They keep batches and spans in lists."""
    with ExitStack() as stack:

        def start(database=None, obstacle=None, **values):
            listener, stop, taken = stack.enter_context(listen("127.0.0.1", 0, "")), threading.Event(), []
            settings = Settings(port=listener.getsockname()[1], **values)
            receiver = stack.enter_context(closing(Receiver(lambda spans, _: taken.extend(spans))))
            grpc_port = stack.enter_context(grpc_server(receiver, "127.0.0.1", 0, settings))

            async def batch(request):
                taken.append(await request.read())
                return web.json_response({"stored": {}})

            questions = stack.enter_context(closing(Questions(settings, database, dict)))
            routes = [*receiver.routes(), *questions.routes(), web.post("/api/v1/batches", batch)]
            thread = threading.Thread(
                target=asyncio.run, args=[Server(settings, lambda: obstacle).serve(routes, listener, stop)]
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop.set)

            def ask(method, path, body=None, token=None, headers=()):
                headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
                with closing(http.client.HTTPConnection("127.0.0.1", settings.port, timeout=30)) as connection:
                    connection.request(method, path, body, headers)
                    response = connection.getresponse()
                    return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())

            url, port = settings.collector_url, settings.port
            return SimpleNamespace(settings=settings, url=url, port=port, grpc_port=grpc_port, taken=taken, ask=ask)

        yield start
