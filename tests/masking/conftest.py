import pytest

from support.masking import KEYS, Shop


@pytest.fixture
def shop(db, tmp_path):
    """Before `policy grants` has run."""
    return Shop(db, tmp_path)


@pytest.fixture
def proxy(shop, guard):
    shop.install()
    return guard(**KEYS)


@pytest.fixture(params=["simple", "extended"])
def agent(request, shop, proxy):
    return shop.client(proxy, extended=request.param == "extended")
