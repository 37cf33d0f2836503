import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from semel.dedupe import formats
from semel.dedupe.model import Claim, ClaimRefusal
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import Worker, outgoing
from tests.servers.server import PASSWORD
from tests.waiting import eventually

on_servers = pytest.mark.parametrize("store_url", ["postgres", "redis"], indirect=True)


async def test_many_can_migrate_at_once_and_again(connect):
    stores = [connect() for _ in range(4)]
    await asyncio.gather(*(store.migrate() for store in stores))
    worker = await Worker(stores[0]).join()
    await worker.finish("m")
    await stores[1].migrate()
    assert await worker.claim("m") is ClaimRefusal.DUPLICATE


async def test_format_that_needs_a_newer_semel_is_refused(store, monkeypatch):
    monkeypatch.setattr(formats, "VERSION", "0.0.9")
    with pytest.raises(UsageError, match=r"needs semel 0\.1\.0 or later.*Upgrade"):
        await store.migrate()


@pytest.mark.parametrize("schema", ["billing", 'Odd "na-me"'])
async def test_stores_of_different_schemas_share_nothing(connect, worker, schema):
    await worker.finish("m")
    other = connect(schema=schema)
    await other.migrate()
    await other.migrate()
    assert await other.workers.members() == []
    apart = await Worker(other).join()
    await apart.finish("m", outgoing=[outgoing("out")])
    assert isinstance(await apart.claim("n"), Claim)
    assert (await other.outbox.counts()).size == 1
    assert (await worker.store.outbox.counts()).size == 0


async def test_diagnose_and_now_need_no_migration(connect):
    store = connect()
    assert await store.diagnose() == []
    now = await store.now()
    assert now.utcoffset() == timedelta(0)
    assert abs(now - datetime.now(UTC)) < timedelta(minutes=5)


async def test_close_never_raises(store, connect):
    await store.effects.begin()
    for each in (store, store, connect()):
        assert await each.close() is None


@on_servers
async def test_wrong_password_is_the_users_mistake_and_is_not_printed(store_url, connect):
    wrong = store_url.replace(PASSWORD, "hunter2").replace("redis://", "redis://nobody:hunter2@")
    with pytest.raises(UsageError) as refusal:
        await connect(wrong).migrate()
    assert "hunter2" not in str(refusal.value)
    assert "\n" not in str(refusal.value)


@on_servers
async def test_stopped_server_is_unavailable_until_it_is_back(
    store_url, server_of, connect, worker
):
    async def answer():
        try:
            return await worker.claim("m")
        except Unavailable:
            return None

    await worker.finish("m")
    server_of(store_url).kill()
    for store in (worker.store, connect()):
        with pytest.raises(Unavailable) as outage:
            await store.workers.members()
        assert PASSWORD not in str(outage.value)
    server_of(store_url).start()
    assert await eventually(answer) is ClaimRefusal.DUPLICATE
