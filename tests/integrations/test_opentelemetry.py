import asyncio
import sqlite3
from contextlib import closing

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.trace import SpanKind, StatusCode

from semel import Batch, Reject, RetryLater
from semel.api import events
from semel.runtime.drain import Stuck

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Spans:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.own = self.provider.get_tracer("test").start_as_current_span

    def named(self, start=""):
        ended = sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)
        return [span for span in ended if span.name.startswith(start)]

    def tree(self, parent=None, depth=0):
        """A line for each span, indented under its parent. A failed one has its error's type."""
        lines = []
        for span in self.named():
            if (span.parent and span.parent.span_id) == parent:
                failed = span.status.status_code is StatusCode.ERROR
                error = f" !{span.attributes['error.type']}" if failed else ""
                lines.append(f"{'  ' * depth}{span.name}{error}")
                lines += self.tree(span.context.span_id, depth + 1)
        return lines


@pytest.fixture
def spans(monkeypatch):
    # The public setter works once in a process, and would trace every later test.
    spans = Spans()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", spans.provider)
    return spans


async def test_one_trace_runs_through_a_retry_a_step_the_outbox_and_a_def_handler(
    spans, make_trial, broker_url
):
    trial = make_trial(broker_url)
    tenants = []

    def call_out(key):
        with spans.own("call"):
            return 1

    @trial.app.handler("orders")
    async def book(order, ctx):
        await ctx.step("charge", call_out)
        if ctx.attempt == 1:
            raise KeyError("no luck")
        with spans.own("price"):
            ctx.publish("receipts", {})

    @trial.app.handler("receipts")
    def mail(receipt, ctx):
        tenants.append(baggage.get_baggage("tenant"))
        with spans.own("render"):
            ctx.step("mail", call_out)

    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with spans.own("request"):
        await trial.app.publish("orders", {}, id="m-1")
    context.detach(token)
    await trial.drain()

    assert spans.tree() == [
        "request",
        "  send orders",
        "    process orders !KeyError",
        "      step charge",
        "        call",
        "    process orders",
        "      step charge",
        "      price",
        "        create receipts",
        "          send receipts",
        "          process receipts",
        "            render",
        "              step mail",
        "                call",
    ]
    assert tenants == ["acme"]
    assert [one.attributes["semel.step.called"] for one in spans.named("step c")] == [True, False]
    kinds = [one.kind for one in spans.named("create") + spans.named("send")]
    assert kinds == [SpanKind.PRODUCER, SpanKind.PRODUCER, SpanKind.CLIENT]

    failed, done = spans.named("process orders")
    assert "in book" in failed.events[0].attributes["exception.stacktrace"]
    assert done.kind is SpanKind.CONSUMER
    assert [link.context.span_id for link in done.links] == [done.parent.span_id]
    system = {"amqp": "rabbitmq", "redis": "redis", "sqlite": "semel"}[broker_url.split(":")[0]]
    assert {name: value for name, value in done.attributes.items() if "server." not in name} == {
        "messaging.system": system,
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "orders",
        "messaging.message.id": "m-1",
        "messaging.consumer.group.name": "shop.book",
        "semel.handler": "book",
        "semel.attempt": 2,
        "semel.outcome": "done",
    }


async def test_replay_and_a_wait_stay_in_the_trace_and_only_the_dead_letter_is_an_error(
    spans, make_trial
):
    trial = make_trial()
    errors = [RetryLater(0), Reject("no")]

    @trial.app.handler("orders.*")
    async def book(order):
        if errors:
            raise errors.pop(0)

    await asyncio.to_thread(trial.app.publish_sync, "orders.17", {})
    await trial.drain()
    await trial.replay()
    await trial.drain()
    assert spans.tree() == [
        "send orders.17",
        "  process orders.*",
        "  process orders.* !semel.errors.Reject",
        "  process orders.*",
    ]


async def test_copies_from_other_traces_are_duplicates_and_show_there(spans, make_trial):
    trial = make_trial()

    @trial.app.handler("orders")
    async def book(order: dict):
        pass

    for payload in ({}, {}, {"other": "content"}):
        await trial.app.publish("orders", payload, id="m")
        await trial.drain()
    assert trial.tally() == {"done": 1, "duplicate": 1, "conflict": 1}
    sent = "send orders"
    ran = "  process orders"
    assert spans.tree() == [sent, ran, sent, ran, sent, f"{ran} !conflict"]
    outcomes = [one.attributes["semel.outcome"] for one in spans.named("process")]
    assert outcomes == ["done", "duplicate", "dead"]


async def test_producers_transaction_carries_the_trace_and_a_refusal_is_an_error(
    spans, make_trial, sqlite_url
):
    trial = make_trial()
    await trial.drain()
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
        db.execute("insert into ledger values ('mine')")
        trial.app.publish_sync("nowhere", {}, tx=db)
    with pytest.raises(Stuck):
        await trial.drain()
    assert spans.tree()[:2] == ["create nowhere", "  send nowhere !refused"]


@pytest.mark.parametrize("given", [TRACEPARENT, TRACEPARENT.encode(), "nonsense", 7, ["a", 1]])
async def test_given_context_is_kept_and_a_malformed_one_is_replaced(spans, make_trial, given):
    trial = make_trial()
    trial.app.handler("orders", name="book")(lambda order: None)
    headers = {"traceparent": given}
    await trial.app.publish("orders", {}, headers=headers)
    await trial.drain()
    [send], [process] = spans.named("send"), spans.named("process")
    is_valid = given in (TRACEPARENT, TRACEPARENT.encode())
    assert process.parent.span_id == (0xB7AD6B7169203331 if is_valid else send.context.span_id)
    assert headers == {"traceparent": given}


async def test_span_of_a_run_that_lost_its_claim_is_ended(spans, make_trial):
    slow, rival = make_trial(concurrency=1, prefetch=1), make_trial()
    began, overtaken = asyncio.Event(), asyncio.Event()
    rival.app.handler("orders", name="book")(lambda order: None)

    @slow.app.handler("orders")
    async def book(order):
        began.set()
        await overtaken.wait()

    await slow.app.publish("orders", {}, id="m")
    async with slow.running(lease=600) as worker:
        await began.wait()
        await slow.store.workers.deregister(worker.services.process)
        await slow.app.publish("orders", {}, id="m")
        async with rival.running():
            await rival.settled(1)
        overtaken.set()
        await slow.settled(1)
    assert spans.tree()[:2] == ["send orders", "  process orders !semel.dedupe.model.Fenced"]


@pytest.mark.parametrize("broken", ["send", "process", "step", "create"])
async def test_tracing_that_fails_costs_no_message(spans, make_trial, caplog, monkeypatch, broken):
    class Faulty(StaticSampler):
        def should_sample(self, parent, trace_id, name, *more):
            if name.startswith(broken):
                raise ZeroDivisionError
            return super().should_sample(parent, trace_id, name, *more)

    spans.provider.sampler = Faulty(Decision.RECORD_AND_SAMPLE)
    monkeypatch.setattr(events, "_reported", set())
    trial = make_trial()

    @trial.app.handler("orders")
    async def book(order, ctx):
        trial.book(ctx, await ctx.step("charge", lambda key: "charged"))
        ctx.publish("receipts", {})

    trial.app.handler("receipts", name="mail")(lambda receipt: None)
    await trial.app.publish("orders", {})
    await trial.drain()
    assert trial.tally() == {"done": 2}
    assert await trial.ledger() == ["charged"]
    assert caplog.text.count("monitoring failed") == 1
    assert len(spans.named("process")) == (0 if broken == "process" else 2)


async def test_without_a_provider_no_header_is_added(make_trial):
    trial = make_trial()
    seen = []
    trial.app.handler("orders", name="book")(lambda order, ctx: seen.append(ctx.message.headers))
    await trial.app.publish("orders", {})
    await trial.drain()
    assert seen == [{}]


TRACED_APP = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from semel import App

app = App("traced")

@app.lifespan
async def lifespan(app):
    trace.set_tracer_provider(TracerProvider())
    yield

@app.handler("orders")
async def book(order, ctx):
    assert trace.get_current_span().is_recording()
    ctx.publish("receipts", {})
"""


async def test_crash_test_passes_an_app_whose_lifespan_turns_tracing_on(processes, tmp_path):
    (tmp_path / "traced.py").write_text(TRACED_APP)
    (tmp_path / "m.jsonl").write_text('{"topic": "orders", "id": "m", "payload": {}}\n')
    test = processes.semel("crashtest", "-A", "traced:app", "--messages", "m.jsonl", cwd=tmp_path)
    assert await test.exited() == 0
    assert "after sending to receipts" in test.output


async def test_each_run_of_a_batch_has_a_span_that_links_to_its_members(spans, make_trial):
    trial = make_trial()

    @trial.app.handler("t", batch=Batch(2, 60))
    async def book(numbers):
        assert len(numbers) == 1

    for n in (1, 2):
        await trial.app.publish("t", n)
    await trial.drain()
    whole, *halves = spans.named("process")
    sent = [span.context.span_id for span in spans.named("send")]
    assert [link.context.span_id for link in whole.links] == sent
    assert [half.links[0].context.span_id for half in halves] == sent
    assert whole.attributes["messaging.batch.message_count"] == 2
    assert (whole.status.status_code, whole.parent) == (StatusCode.ERROR, None)


async def test_each_tick_has_a_trace_of_its_own(spans, make_trial):
    trial = make_trial()
    trial.app.schedule(every=0.1, name="job")(lambda tick: None)
    async with trial.running():
        await trial.settled(2)
    ticks = spans.named("process")
    assert len({span.context.trace_id for span in ticks}) == len(ticks) >= 2


async def test_a_propagated_traceparent_does_not_hide_the_handlers_span(spans, make_trial):
    trial = make_trial(propagate=["traceparent"])

    @trial.app.handler("t")
    async def forward(payload, ctx):
        ctx.publish("next", {})

    @trial.app.handler("next")
    async def last(payload): ...

    await trial.deliver()
    [created], [processed] = spans.named("create next"), spans.named("process next")
    assert processed.parent.span_id == created.context.span_id
