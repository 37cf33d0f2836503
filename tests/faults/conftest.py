import pytest

pytest.register_assert_rewrite("tests.faults.shop")

from tests.faults.shop import DjangoShop, Shop  # noqa: E402


@pytest.fixture
async def shop(broker_url, store_url, tmp_path, processes, request):
    kind = DjangoShop if getattr(request, "param", None) == "django" else Shop
    async with kind(broker_url, store_url, tmp_path, processes).opened() as shop:
        yield shop
