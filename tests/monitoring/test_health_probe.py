import asyncio

from semel.errors import Unavailable
from semel.processes import endpoints
from semel.processes.endpoints import SharedRequest


async def test_callers_share_one_request_and_its_answer():
    asked = []

    async def ask():
        asked.append(1)
        return "figures"

    request = SharedRequest(ask, patience=60, keep=30)
    assert await asyncio.gather(*(request.answer() for _ in range(50))) == ["figures"] * 50
    assert await request.answer() == "figures"
    assert len(asked) == 1


async def test_slow_answer_keeps_nobody_waiting_and_serves_the_next_caller(monkeypatch):
    monkeypatch.setattr(endpoints, "_WAIT", 0.01)
    reply = asyncio.get_running_loop().create_future()
    request = SharedRequest(lambda: reply, patience=60, keep=30)
    assert await request.answer() is None
    monkeypatch.undo()
    reply.set_result("figures")
    assert await request.answer() == "figures"


async def test_old_answer_is_not_given_once_the_server_has_failed_or_is_long_silent(monkeypatch):
    monkeypatch.setattr(endpoints, "_WAIT", 0.2)

    async def refuse():
        raise Unavailable("down")

    for fault in (refuse, asyncio.Event().wait):
        replies = iter([lambda: asyncio.sleep(0, "figures"), fault])
        request = SharedRequest(lambda replies=replies: next(replies)(), patience=60, keep=0)
        assert await request.answer() == "figures"
        assert await request.answer() is None
        await request.close()
