"""A rolling deploy: released and present workers share a store that the present code migrated."""

from collections import Counter
from itertools import count
from uuid import uuid4

import pytest
from yarl import URL

from semel import App
from tests.compatibility.releases import changing, each_pair, notes, order
from tests.faults.ledger import Ledger
from tests.waiting import eventually

KEYS = "abc"
RUN = "run", "--lease", 2, "--concurrency", 4


@pytest.mark.parametrize(("broker_url", "store_url"), each_pair, indirect=True)
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_released_and_present_workers_finish_each_others_messages_once_and_in_order(
    old, new, broker_url, store_url, tmp_path
):
    ledger, sent, numbers = Ledger(store_url), [], count()
    await new.run("setup", "create_ledger")

    async def send_some(producer):
        for _ in range(4):
            number = next(numbers)
            sent.append(order("plain", f"plain-{number}", cents=1 + number % 2))
            sent.extend(order("ordered", f"{key}-{number}", key=key) for key in KEYS)
        for message in sent[-16:] * 2:
            await producer.publish(**message)

    async def is_all_booked():
        return await ledger.size() >= 2 * len(sent)

    async def kill_within_a_step(release, worker, producer):
        flag = tmp_path / f"hang-{release.version}"
        flag.touch()

        async def hangs():
            if await is_all_booked():  # the other worker took them all
                await send_some(producer)
            return release.version in [version for version, _ in notes(tmp_path, "hung")]

        await eventually(hangs, 90)
        await send_some(producer)  # some of these stand behind what hangs
        worker.kill()
        flag.unlink()

    async with App("shop", broker=broker_url, store=store_url) as producer:
        workers = {release: release.start(*RUN) for release in (old, new)}
        for victim in old, new:
            for worker in workers.values():
                await worker.logged("is running")
            await kill_within_a_step(victim, workers[victim], producer)
            await eventually(is_all_booked, 90)
            assert workers[new if victim is old else old].running
            workers[victim] = victim.start(*RUN)
    await old.run(["send", *sent[-40:]])
    await new.run("run --drain --lease 2")

    booked = [row.id for row in await ledger.rows()]
    ids = [message["id"] for message in sent]
    assert Counter(booked) == Counter([*ids, *(f"receipt {id}" for id in ids)])
    for key in KEYS:
        assert [id for id in booked if id[0] == key] == [id for id in ids if id[0] == key]
    calls = notes(tmp_path, "calls")
    assert changing(calls) == changing(notes(tmp_path, "derived")) == set()
    for version, id in notes(tmp_path, "hung"):
        assert {caller for caller, called, _ in calls if called == id} > {version}
    reports = await old.reports("status", "dlq list")
    assert reports["dlq list"] == []
    assert not any(one["running"] or one["waiting"] for one in reports["status"]["handlers"])


@pytest.fixture
async def insert_only_url(store_url):
    """For a producer with the rights that docs/stores.md gives it."""
    if store_url.startswith("sqlite"):
        yield store_url
        return
    role, query = f"web_{uuid4().hex}", Ledger(store_url).query
    await query(f"create role {role} login password 'web'")
    yield str(URL(store_url).with_user(role).with_password("web"))
    await query(f"drop owned by {role}")
    await query(f"drop role {role}")


@pytest.mark.parametrize("broker_url", ["embedded"], indirect=True)
@pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)
async def test_a_released_producer_that_may_only_insert_still_reaches_the_outbox(
    old, new, store_url, insert_only_url
):
    ledger = Ledger(store_url)
    await old.run("setup", "create_ledger")
    if role := URL(insert_only_url).user:
        await ledger.query(f"grant usage on schema semel to {role}")
        await ledger.query(f"grant insert on semel.outbox to {role}")

    def send(id):
        return ["send_in_transaction", insert_only_url, order("plain", id)]

    await old.run(send("before"))
    await new.run("setup")
    await old.run(send("after"), send("before"))
    await new.run("run --drain")

    booked = sorted(row.id for row in await ledger.rows())
    assert booked == ["after", "before", "receipt after", "receipt before"]
