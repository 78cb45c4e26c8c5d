from functools import partial

import pytest

from pgguard.approvals import approvers
from support.approvals import Asker, Desk
from support.wire import dial


@pytest.fixture(params=["simple", "extended"])
def connect(request):
    return partial(dial, extended=request.param == "extended")


@pytest.fixture
def desk(db):
    return Desk(db, 20)


@pytest.fixture
def asker(db):
    """Installs the ledger, and opens an `Asker` on each call."""
    db.install_ledger()
    return lambda *user, **parameters: Asker(db.connect(*user, **parameters))


@pytest.fixture
def new_approver(db, asker):
    def create(attributes=""):
        role = db.create_role(attributes)
        with db.server.connect(db.name) as owner:
            approvers.add(owner, role)
        return db.connect(role)

    return create


@pytest.fixture
def approver(new_approver):
    """The connection of a role that may decide, and has no other privilege."""
    return new_approver()
