"""Django's `@transaction.atomic` services and a SIGKILL. test_boundaries.py has every boundary."""

import pytest

from tests.faults.app import Order


@pytest.mark.parametrize(
    ("broker_url", "store_url", "shop"),
    [
        ("redis", "postgres", "django"),
        pytest.param("rabbitmq", "postgres", "django", marks=pytest.mark.slow),
        pytest.param("embedded", "sqlite", "django", marks=pytest.mark.slow),
    ],
    indirect=True,
)
async def test_atomic_services_take_effect_once_although_their_worker_is_killed(shop):
    orders = [Order(f"o-{n}", ("staged", "direct")[n % 2], held=n == 201) for n in range(401)]
    await shop.send(*orders)

    victim = shop.spawn()
    await shop.journal.wait("held", id="o-201")  # its service has returned, and others are running
    victim.kill()
    await shop.deregister(victim)
    assert "o-201" not in await shop.booked()

    shop.release()
    await shop.drain(consumer=victim.name)
    await shop.assert_booked_once(*orders)
