from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_until
from support.ledger import Client


@pytest.fixture
def client(db):
    """Installs the ledger, and opens a `Client` on each call."""
    db.install_ledger()
    return lambda *user, **parameters: Client(db.connect(*user, **parameters))


@pytest.fixture
def blocked(db):
    """Starts a call, waits until it blocks on a lock, and gives its future."""
    threads = ThreadPoolExecutor()

    def start(function, *arguments):
        future = threads.submit(function, *arguments)
        wait_until(db.blocked, "the call to block")
        return future

    yield start
    threads.shutdown(wait=False)
