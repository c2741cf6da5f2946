import pytest
from support.servers import SMALL_SERVER_FLAGS, Server


@pytest.fixture(scope="session")
def overlapped_server(chat_model):
    """The same as `server`, with two steps in flight as on a GPU."""
    with Server(chat_model[0], *SMALL_SERVER_FLAGS, steps_in_flight=2) as started:
        yield started.ready()


@pytest.fixture
def steps_in_flight():
    """The mark `with_and_without_overlap` replaces this."""
    return 1


@pytest.fixture
def server(server, steps_in_flight, request):
    if steps_in_flight == 2:
        return request.getfixturevalue("overlapped_server")
    return server
