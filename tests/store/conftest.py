import pytest

from tests.support.stores import WAYS, fresh_store


@pytest.fixture(params=WAYS)
def database(request):
    with fresh_store(request, request.param) as database:
        yield database
