"""From a call by Celery's real client to the arguments of the function."""

import pickle
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import celery
import pydantic
import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from semel import App, Context, Router, SyncContext, UsageError
from semel.app import definition_of
from semel.testing import Harness

AMOUNT = Decimal("12345678901234567890.123456789010")
ORDER = UUID("0b7e5c1e-7a4b-4d5e-9c1f-2a3b4c5d6e7f")
VALUES = [
    *(AMOUNT, ORDER, datetime(2030, 1, 2, 3, 4, 5, 678901, UTC), date(2030, 1, 2), time(3, 4, 5)),
    *("zwölf".encode(), b"\xff\x00", 2**70, 0.1, None),
]


@dataclass
class Line:
    sku: UUID
    price: Decimal


class Invoice(pydantic.BaseModel):
    total: Decimal
    due: date


@pytest.fixture
def app():
    return App("shop")


async def test_tagged_values_arrive_as_they_were_passed(app, client, deliver):
    got = []

    @app.celery_task("untyped")
    def untyped(*values, nested):
        got.append([list(values), nested])

    @app.celery_task("typed")
    async def typed(amount: Decimal, data: bytes, lines: list[Line], invoice: Invoice):
        got.append([amount, data, lines, invoice])

    line, invoice = Line(ORDER, AMOUNT), Invoice(total=AMOUNT, due=date(2030, 1, 2))
    client.send_task("untyped", VALUES, {"nested": {"all": VALUES}})
    client.send_task("typed", [AMOUNT, b"\xff", [vars(line)], invoice.model_dump()])
    async with Harness(app) as harness:
        assert [(await deliver(harness)).outcome for _ in range(2)] == ["done", "done"]
    assert repr(got) == repr([[VALUES, {"all": VALUES}], [AMOUNT, b"\xff", [line], invoice]])


async def test_number_in_json_becomes_a_decimal_with_all_its_digits(app):
    got = []

    @app.celery_task("pay")
    def pay(amount: Decimal):
        got.append(str(amount))

    async with Harness(app) as harness:
        await harness.deliver(
            "pay", f"[[{AMOUNT}], {{}}]".encode(), content_type="application/json"
        )
        await harness.deliver("pay", [[], {"amount": AMOUNT}])
    assert got == [str(AMOUNT)] * 2


async def test_every_kind_of_parameter_is_filled_beside_the_context(app, client, deliver):
    got = []

    @app.celery_task("mixed")
    def mixed(a: int, /, b=2, *rest: int, context=None, note: str = None, ctx, **more: Decimal):  # noqa: RUF013
        got.append((a, b, rest, context, note, more, ctx.message.id))

    @app.celery_task("first")
    async def first(ctx: Context, a=1, b=2):
        got.append((a, b, ctx.message.topic))

    client.send_task("mixed", [1, 5, 6, 7], {"context": {"x": 1}, "fee": AMOUNT}, task_id="t-1")
    client.send_task("mixed", [1], {"note": None}, task_id="t-2", serializer="msgpack")
    client.send_task("first", [], {"b": 9})
    async with Harness(app) as harness:
        for _ in range(3):
            await deliver(harness)
    assert got == [
        (1, 5, (6, 7), {"x": 1}, None, {"fee": AMOUNT}, "t-1"),
        (1, 2, (), None, None, {}, "t-2"),
        (1, 9, "first"),
    ]


async def test_task_of_a_router_writes_through_a_session(app, client, deliver):
    router = Router()

    @router.celery_task("pay")
    def pay(order_id: int, session: Session):
        session.execute(text("insert into ledger values (:id)"), {"id": order_id})

    app.include(router)
    client.send_task("pay", [7])
    async with Harness(app) as harness:
        await harness.execute("create table ledger (id integer)")
        await deliver(harness)
        assert await harness.fetch("select * from ledger") == [(7,)]


def test_task_reads_the_queue_that_its_router_names(app):
    router = Router(queue="payments")
    router.celery_task("pay", name="pay")(lambda: None)
    router.celery_task("mail", name="mail", queue="mails")(lambda: None)
    app.celery_task("ship", name="ship")(lambda: None)
    app.include(router)
    queues = {name: one.queue for name, one in definition_of(app).handlers.items()}
    assert queues == {"pay": "payments", "mail": "mails", "ship": "celery"}


async def test_function_serves_celerys_producers_and_semel_at_once(app, client, deliver):
    got = []

    @client.task(name="pay", shared=False)
    @app.celery_task("pay")
    def pay(order_id: int, *, ctx: SyncContext | None = None):
        got.append((order_id, ctx.attempt))

    pay.delay(7)
    async with Harness(app) as harness:
        await deliver(harness)
    assert got == [(7, 1)]


class Planted:
    def __reduce__(self):
        return pytest.fail, ("the pickle was loaded",)


async def test_what_cannot_run_is_a_dead_letter_that_says_why(app, client, deliver):
    @app.celery_task("pay")
    def pay(order_id: int, fee: float = 0, receipt: bytes = b""):
        raise AssertionError

    def call(*args, **options):
        return client.signature("pay", args, **options)

    def old_protocol():
        with celery.Celery(broker="memory://", set_as_current=False) as old:
            old.conf.task_protocol = 1
            old.send_task("pay", [1])

    cases = [
        (call("1").delay, "invalid", "argument 'order_id' is not a valid int"),
        (call(1, AMOUNT).delay, "invalid", "argument 'fee' is not a valid float"),
        (call(1, 2**53 + 1).delay, "invalid", "would become a float"),
        (call(1, 0, "abcd").delay, "invalid", "argument 'receipt' is not a valid bytes"),
        (call().delay, "invalid", "missing a required argument: 'order_id'"),
        (lambda: call(1).delay(ctx=2), "invalid", "unexpected keyword argument 'ctx'"),
        (call({"__type__": "money", "__value__": 1}).delay, "undecodable", "tagged 'money'"),
        (call({"__type__": "decimal", "__value__": "x"}).delay, "undecodable", "'x' is not one"),
        (call(Planted(), serializer="pickle").delay, "undecodable", "pickle, which semel never"),
        ((call(1) | call()).delay, "invalid", "part of a chain"),
        (call(1, chord=call()).delay, "invalid", "part of a chord"),
        (call(1, link=call()).delay, "invalid", "has callbacks"),
        (call(1, link_error=call()).delay, "invalid", "has error callbacks"),
        (call(1, headers={"eta": "soon"}).delay, "invalid", "'soon', is not an ISO 8601 time"),
        (lambda: client.send_task("mail"), "no-handler", "takes task 'mail'"),
        (old_protocol, "no-handler", "task_protocol = 2"),
    ]
    async with Harness(app) as harness:
        for send, reason, words in cases:
            send()
            result = await deliver(harness)
            assert result.reason == reason and words in result.error, result
        assert len(await harness.dead_letters()) == len(cases)
    with pytest.raises(pytest.fail.Exception):
        pickle.loads(pickle.dumps(Planted()))


async def test_first_task_of_a_chain_runs_alone_once_the_rest_is_edited_out(app, client, deliver):
    got = []

    @app.celery_task("pay")
    def pay(order_id: int):
        got.append(order_id)

    (client.signature("pay", [1]) | client.signature("mail")).delay()
    async with Harness(app) as harness:
        id = (await deliver(harness)).message_id
        with pytest.raises(UsageError, match=r"not a valid int.*Correct the new payload\.$"):
            await app.dead_letters.edit(id, [["x"], {}, {"chain": None}])
        await app.dead_letters.edit(id, [[1], {}, {"chain": None}])
        await app.dead_letters.replay(id)
        await harness.drain()
    assert got == [1]


async def test_handler_with_when_takes_other_tasks_but_skips_none(app, client, deliver):
    app.celery_task("pay", name="pay")(lambda: None)
    is_noise = lambda message: message.headers["task"] == "celery.backend_cleanup"  # noqa: E731
    app.handler("#", queue="celery", name="drop", when=is_noise)(lambda body: None)
    async with Harness(app) as harness:
        for task in ("pay", "celery.backend_cleanup", "mail"):
            client.send_task(task)
            await deliver(harness)
        ends = [(one.handler, one.outcome) for one in harness.results]
    assert ends == [("pay", "done"), ("drop", "done"), ("celery", "dead")]


async def test_decode_recipe_reads_tags_and_leaves_them_to_a_handler_that_takes_a_dict(
    app, client, deliver
):
    got = []
    recipe = {"queue": "celery", "decode": lambda m: m.payload[0][0]}

    @app.handler("#", id="sku", when=lambda m: m.headers["task"] == "typed", **recipe)
    async def typed(line: Line, ctx: Context):
        got.append((ctx.message.id, line))

    @app.handler("#", when=lambda m: m.headers["task"] == "by_hand", **recipe)
    async def by_hand(line: dict):
        got.append(line["price"]["__value__"])

    async with Harness(app) as harness:
        for task in ("typed", "by_hand"):
            client.send_task(task, [{"sku": ORDER, "price": AMOUNT}])
            await deliver(harness)
    assert got == [(str(ORDER), Line(ORDER, AMOUNT)), str(AMOUNT)]


def model(order: Planted): ...


def generator(order_id):
    yield


async def wrong_context(order_id, ctx: SyncContext): ...


@pytest.mark.parametrize(
    ("task", "function", "options", "words"),
    [
        ("pay", lambda: None, {}, "takes the same task"),
        ("shop.*", lambda: None, {}, "not the name of a task"),
        ("", lambda: None, {}, "not the name of a task"),
        ("t", lambda self, order_id: None, {}, "as with bind=True"),
        ("t", model, {}, "parameter 'order' is annotated .*Planted"),
        ("t", generator, {}, "generator"),
        ("t", wrong_context, {}, "gets a Context"),
        ("t", lambda: None, {"order_by": "id"}, "no option 'order_by'"),
        ("t", lambda: None, {"queue": None}, "Give a queue's name"),
        ("t", lambda: None, {"queue": "events"}, "Give 'listen' a when="),
    ],
)
def test_wrong_registration_is_refused(app, task, function, options, words):
    app.celery_task("pay", name="pay")(lambda: None)
    app.handler("#", queue="events", name="listen")(lambda event: None)
    with pytest.raises(UsageError, match=words):
        app.celery_task(task, name="new", **options)(function)


def test_decorator_needs_a_name_and_a_plain_function(app, client):
    with pytest.raises(UsageError, match="needs the task's name"):
        app.celery_task(model)
    with pytest.raises(UsageError, match="below Celery's decorator"):
        app.celery_task("pay")(client.task(shared=False)(model))
