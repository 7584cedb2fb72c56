from contextlib import ExitStack

import pytest

from tests.proxy.rig import Rig
from tests.support.upstream import Upstream


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def proxy_to(monkeypatch):
    with ExitStack() as rigs:
        yield lambda url, **settings: rigs.enter_context(Rig(monkeypatch, url, **settings))


@pytest.fixture
def proxy(upstream, proxy_to):
    return proxy_to(upstream.url, route_header="X-Route", tenant_header="X-Tenant")
