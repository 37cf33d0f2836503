"""An app's own logging configuration neither silences semel nor doubles its lines."""

import json

import pytest

APP = """
import json, logging.config, os
from semel import App, Reject

app = App("shop")

def configure(moment):
    config = {"version": 1, **json.loads(os.environ["CONFIG"])}
    if moment == "import" and os.environ["WHEN"] == "django":
        import django, django.conf
        django.conf.settings.configure(LOGGING=config)
        django.setup()
    elif moment == os.environ["WHEN"]:
        logging.config.dictConfig(config)

configure("import")

@app.lifespan
async def lifespan(app):
    configure("lifespan")
    await app.publish("t", {}, id="m")
    yield

@app.handler("t")
async def refuse(payload):
    raise Reject("no")
"""
BESIDE = """
import asyncio, shop

async def main():
    dead = asyncio.Event()
    shop.app.on_dead(lambda dead_letter: loop.call_soon_threadsafe(dead.set))
    loop = asyncio.get_running_loop()
    async with shop.app.running():
        await dead.wait()

asyncio.run(main())
"""
STDERR = {"class": "logging.StreamHandler", "formatter": "own"}
OWN = {
    "formatters": {"own": {"format": "OWN %(message)s"}},
    "handlers": {
        "console": STDERR,
        "errors": STDERR | {"level": "ERROR"},
        "alerts": {"class": "logging.FileHandler", "filename": "alerts.log", "level": "ERROR"},
    },
}


def root(*handlers):
    return OWN | {"root": {"handlers": handlers, "level": "WARNING"}}


def named(**settings):
    return OWN | {"loggers": {"semel": settings}}


def formats(log, text):
    return ["own" if "OWN" in line else "semel" for line in log.splitlines() if text in line]


@pytest.fixture
def start(processes, tmp_path):
    (tmp_path / "shop.py").write_text(APP)

    async def start(config, when, *arguments):
        process = processes.python(*arguments, CONFIG=json.dumps(config), WHEN=when)
        assert await process.exited() == 0
        return process.log

    return start


@pytest.mark.parametrize(
    ("config", "when", "options", "started", "dead"),
    [
        ({}, "import", (), ["semel"], ["semel"]),
        ({}, "lifespan", ("--processes", "1"), ["semel"], ["semel"]),
        (root(), "lifespan", (), ["semel"], ["semel"]),
        (root("console"), "django", (), ["own"], ["own"]),
        (root("console"), "import", ("--log-format", "json"), ["own"], ["own"]),
        (root("alerts"), "import", (), ["semel"], ["semel"]),
        (root("errors"), "import", (), ["semel"], ["own"]),
        (named(handlers=["console"]), "import", (), ["own"], ["own"]),
        (named(level="ERROR"), "import", (), [], ["semel"]),
        (named(handlers=["alerts"], propagate=False), "import", (), [], []),
    ],
)
async def test_each_line_appears_once_unless_the_app_names_semels_logger(
    start, config, when, options, started, dead
):
    log = await start(config, when, "-m", "semel", "run", "shop", "--drain", *options)
    assert formats(log, "app shop is running") == started
    assert formats(log, "dead letter, rejected") == dead


async def test_a_worker_within_another_program_logs_as_that_program_says(start):
    log = await start(root("console"), "import", "-c", BESIDE)
    assert formats(log, "app shop is running") == []
    assert formats(log, "dead letter, rejected") == ["own"]


FIELDS = """
import logging
from decimal import Decimal
from semel import App, Reject

app = App("shop", propagate=["correlation_id"])
cycle = []
cycle.append(cycle)

class Unprintable:
    def __repr__(self):
        raise ValueError

@app.lifespan
async def lifespan(app):
    await app.publish("t", {}, id="m", headers={"correlation_id": "c-1"})
    yield

@app.handler("t")
def book(payload):
    usual = {"amount": Decimal("1.10"), "lines": {1: [True]}, "note": "a\\nb", "level": 3}
    odd = {"cycle": cycle, "huge": 2**70, "broken": Unprintable(), "half": "\\ud800"}
    logging.getLogger("shop").info("booking", extra=usual | odd)
    raise Reject("no")
"""


async def lines_with_fields(processes, tmp_path, format):
    (tmp_path / "shop.py").write_text(FIELDS)
    worker = processes.semel("run", "shop", "--drain", "--log-format", format)
    assert await worker.exited() == 0
    return [line for line in worker.log.splitlines() if "c-1" in line]


async def test_json_lines_keep_extra_fields_whatever_they_hold(processes, tmp_path):
    own, dead = map(json.loads, await lines_with_fields(processes, tmp_path, "json"))
    about = {"handler": "book", "message_id": "m", "correlation_id": "c-1"}
    assert about.items() <= dead.items() and about.items() <= own.items()
    assert dead["traceback"].splitlines()[1].endswith("in book")
    assert {
        "level": "info",
        "extra_level": 3,
        "amount": "1.10",
        "lines": {"1": [True]},
        "note": "a\nb",
        "cycle": "[[...]]",
        "huge": str(2**70),
        "broken": "<Unprintable>",
    }.items() <= own.items()


async def test_text_lines_keep_extra_fields_on_one_line(processes, tmp_path):
    own, dead = await lines_with_fields(processes, tmp_path, "text")
    assert "amount=Decimal('1.10')" in own and "note='a\\nb'" in own and "half=" in own
    assert "dead letter" in dead and dead.endswith("correlation_id='c-1'")
