import enum
import json
import os
import shutil
import subprocess
import tarfile
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import kombu.utils.json
import msgspec
import pydantic
import pytest
from celery import Celery
from jsonschema import Draft7Validator

from semel import App, Batch, Message, Router
from semel.app import definition_of
from semel.operations.asyncapi import document

SPECS = "@asyncapi/specs@6.11.1"


class Currency(enum.Enum):
    EUR = "EUR"


@dataclass
class Order:
    id: str
    amount: Decimal
    currency: Currency = Currency.EUR
    parts: "list[Order] | None" = None


class Click(msgspec.Struct, tag=True):
    at: tuple[int, int]


class Scroll(msgspec.Struct, tag=True):
    discriminator: int


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    expiry: tuple[int, int]


class Cash(pydantic.BaseModel):
    kind: Literal["cash"]


class Refund(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0, alias="Cents")
    by: Card | Cash = pydantic.Field(discriminator="kind")
    order: Order | None = None


class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
    value: App


Namesake = make_dataclass("Order", [("number", int)])
app, router = App("shop", propagate=["correlation_id"]), Router()
app.include(router)


@router.handler("orders.paid", "orders.*.late")
async def book(order: Order):
    """Book an order."""


@app.handler("orders.paid")
def ship(order: Order): ...
@app.handler("orders.paid", "#")
async def audit(message: Message): ...
@app.handler("clicks", batch=Batch(size=50))
async def count(events: list[Click | Scroll]): ...
@app.handler("refunds")
async def refund(refund: Refund): ...
@app.handler("{legacy}:orders/größe")
async def legacy(order: Namesake): ...
@app.handler("notes")
async def note(text: str): ...
@app.handler("scans")
async def scan(image: bytes): ...
@app.handler("wrapped", decode=lambda message: message.payload["message"])
async def unwrap(order: Order): ...
@app.handler("opaque")
async def opaque(payload: Opaque): ...
@router.schedule("0 3 * * *", tz="Europe/Berlin")
async def close_day(tick: datetime): ...


@router.celery_task("shop.tasks.pay")
def pay(order_id: int, amounts: list[Decimal], note: str = None, *, at: datetime, ctx): ...  # noqa: RUF013
@app.celery_task("shop.tasks.add")
def add(*numbers: int, **labels: str): ...
@app.celery_task("shop.tasks.ping")
def ping(): ...


@pytest.fixture(scope="module")
def described():
    return document(definition_of(app), "1.2.3")


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """AsyncAPI's makers publish its schema only as an npm package."""
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("npm is not installed")
    folder = tmp_path_factory.mktemp("asyncapi")
    subprocess.run(["npm", "pack", "--silent", "--prefer-offline", SPECS], cwd=folder, check=True)
    with tarfile.open(next(folder.glob("*.tgz"))) as package:
        schema = json.load(package.extractfile("package/schemas/3.0.0-without-$id.json"))
    return Draft7Validator(schema)


def follow(described, reference):
    for key in reference["$ref"].split("/")[1:]:
        described = described[key]
    return described


def references_in(value):
    if isinstance(value, dict) and "$ref" in value:
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from references_in(inner)


def message_of(described, operation):
    [reference] = described["operations"][operation]["messages"]
    return follow(described, reference)


def fits(described, operation, payload):
    schema = {"allOf": [message_of(described, operation)["payload"]]}
    return Draft7Validator(schema | {"components": described["components"]}).is_valid(payload)


def test_document_is_valid_by_the_official_schema(described, official):
    official.validate(described)
    assert all(isinstance(follow(described, one), dict) for one in references_in(described))
    assert not official.is_valid(described | {"components": {"schemas": {"A": {"type": "no"}}}})
    official.validate(document(definition_of(App("producer")), "1"))


CARD = {"kind": "card", "expiry": [1, 2030]}


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        ("ship", {"id": "o", "amount": "1.10"}, {"id": "o"}),
        ("ship", {"id": "o", "amount": 1.1}, {"id": "o", "amount": 1, "currency": "XXX"}),
        ("ship", {"id": "o", "amount": 1, "parts": []}, {"id": "o", "amount": 1, "parts": [{}]}),
        ("count", {"type": "Click", "at": [1, 2]}, {"type": "Click", "at": [1, "2"]}),
        ("count", {"type": "Scroll", "discriminator": 1}, {"type": "Scroll", "discriminator": ""}),
        ("refund", {"Cents": 1, "by": CARD}, {"Cents": 0, "by": CARD}),
        ("refund", {"Cents": 1, "by": CARD}, {"Cents": 1, "by": CARD | {"expiry": [1, "x"]}}),
        ("legacy", {"number": 1}, {"id": "o", "amount": 1}),
        ("note", "text", 1),
    ],
)
def test_a_payloads_schema_takes_what_its_handler_takes(described, operation, good, bad):
    assert fits(described, operation, good) and not fits(described, operation, bad)


def test_handlers_of_one_topic_share_its_channel_and_those_of_one_type_its_message(described):
    channel, operations = described["channels"]["orders.paid"], described["operations"]
    assert list(channel["messages"]) == ["Order", "any"]
    assert {
        one["x-semel-queue"]
        for one in operations.values()
        if follow(described, one["channel"]) is channel
    } == {"shop.book", "shop.ship", "shop.audit"}
    assert operations["book.orders.paid"]["description"] == "Book an order."
    assert list(channel["messages"]["Order"]["headers"]["properties"]) == ["correlation_id"]


def test_a_tasks_schema_takes_what_celery_sends(described):
    def sent(*args, **kwargs):
        message = Celery(set_as_current=False).amqp.as_task_v2("id", "task", args, kwargs)
        return json.loads(kombu.utils.json.dumps(message.body))

    now = datetime.now(UTC)
    assert fits(described, "pay", sent(1, [Decimal("1.10")], None, at=now))
    assert fits(described, "add", sent(1, 2, by="me")) and fits(described, "ping", sent())
    for task, call in [
        ("pay", sent("1", [], at=now)),
        ("pay", sent(1, amounts=[{}], at=now)),
        ("pay", sent(1, [], at=now, ctx=1)),
        ("add", sent(1, "2")),
        ("add", sent(by=1)),
        ("ping", sent(1)),
    ]:
        assert not fits(described, task, call), call
    tasks = described["channels"]["celery"]["messages"].values()
    assert [one["headers"]["properties"]["task"]["const"] for one in tasks] == [
        f"shop.tasks.{name}" for name in ("pay", "add", "ping")
    ]


def test_wildcards_and_braces_become_parameters(described):
    channels = {one.get("title"): one for one in described["channels"].values()}
    assert channels["orders.*.late"]["address"] == "orders.{word2}.late"
    assert channels["#"]["address"] == "{word1}"
    odd = "{legacy}:orders/größe"
    assert channels[odd]["parameters"] == {"word1": {"enum": [odd]}}


def test_batches_schedules_and_bodies_that_no_schema_describes_are_marked(described):
    operations = described["operations"]
    assert operations["count"]["x-semel-batch"] == {"size": 50}
    assert operations["close_day"]["x-semel-schedule"] == "0 3 * * * (Europe/Berlin)"
    assert follow(described, operations["close_day"]["channel"])["address"] is None
    assert message_of(described, "scan")["contentType"] == "application/octet-stream"
    assert (
        message_of(described, "unwrap")["x-semel-decoded"]
        == message_of(described, "ship")["payload"]
    )
    assert fits(described, "unwrap", {"message": {}})
    assert "has no JSON Schema" in message_of(described, "opaque")["payload"]["description"]


async def test_command_prints_only_the_document_and_needs_no_server(processes, tmp_path):
    source = "import semel\nprint('hello')\napp = semel.App('shop')\n"
    (tmp_path / "shop.py").write_text(source + "@app.handler('t')\ndef take(n: int): ...")
    command = processes.semel("asyncapi", "--app", "shop", "--api-version", "2.3")
    assert await command.exited() == 0
    printed = json.loads(command.output)
    assert printed["info"] == {"title": "shop", "version": "2.3"}
    assert message_of(printed, "take")["payload"] == {"type": "integer"}
    assert not (tmp_path / ".semel").exists()
