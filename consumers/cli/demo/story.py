"""What the demo does and says. Every figure that it shows about the books is read from them."""

import asyncio
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from semel.cli.demo.bank import NEEDS_APPROVAL, Payment, dollars, topic_of
from semel.cli.demo.sandbox import Sandbox, sandboxed
from semel.cli.output import progress
from semel.drivers.text import printable
from semel.drivers.urls import redacted
from semel.errors import SemelError
from semel.processes.program import cancel_on_sigterm

_PAYMENTS = 2000
_DUPLICATES = 1000
_ACCOUNTS = ("ada", "edsger", "grace", "leslie")

_console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


async def tell(broker: str | None, store: str | None) -> None:
    cancel_on_sigterm()
    began = time.monotonic()
    payments, messages = _make_payments()
    async with sandboxed(broker, store) as sandbox:
        _console.print("semel demo: each message takes effect once", style="bold")
        for role, url in ("broker", broker), ("store", store):
            where = printable(redacted(url)) if url else "SQLite, in a temporary folder"
            _console.print(f"{role + ':':<8}{where}", style="dim")
        _console.print(f"app:    {sandbox.app.name}", style="dim")
        await _send(sandbox, messages)
        await _work_through_a_kill(sandbox)
        await _replay(sandbox)
        await _audit(sandbox, payments, messages)
    _console.print(
        f"\nThe books are right: {len(messages):,} messages, {len(payments):,} payments, "
        f"each booked once ({time.monotonic() - began:.1f} s).",
        style="bold green",
    )


def _make_payments() -> tuple[list[Payment], list[Payment]]:
    """The payments, and the messages that carry them."""
    dice = random.Random(1)
    payments = [
        Payment(f"pay-{number:04}", dice.choice(_ACCOUNTS), dice.randint(1_00, 99_99))
        for number in range(1, _PAYMENTS)
    ]
    payments.append(Payment(f"pay-{_PAYMENTS}", _ACCOUNTS[0], NEEDS_APPROVAL + 2_500_00))
    messages = payments + dice.choices(payments, k=_DUPLICATES)
    dice.shuffle(messages)
    return payments, messages


async def _send(sandbox: Sandbox, messages: Sequence[Payment]) -> None:
    _heading(1, f"Send {_PAYMENTS:,} payments, and {_DUPLICATES:,} duplicates of them")
    topic = topic_of(sandbox.app.name)
    await asyncio.gather(*(sandbox.app.publish(topic, each, id=each.id) for each in messages))
    _say(f"The broker has {len(messages):,} messages. The handler does not check for duplicates.")


async def _work_through_a_kill(sandbox: Sandbox) -> None:
    _heading(2, "Run two worker processes, and kill one at work")
    async with sandbox.draining(processes=2) as ended:
        booked = await _watch(sandbox, ended, until=_PAYMENTS // 3)
        workers = await sandbox.services.store.workers.members()
        for victim in workers[:1]:
            with suppress(ProcessLookupError):
                os.kill(victim.pid, signal.SIGKILL)
                _say(f"SIGKILL to process {victim.pid}, with {booked:,} payments booked.", "red")
        booked = await _watch(sandbox, ended)
    _say(f"The workers have finished, with {booked:,} payments booked.")


async def _watch(sandbox: Sandbox, ended: asyncio.Task[int], until: float = float("inf")) -> int:
    """Show the ledger growing until it has so many entries or the workers end. Returns its size."""
    booked, is_over = 0, False
    with progress("   Booking", _PAYMENTS) as advance:
        while booked < until and not is_over:
            is_over = bool((await asyncio.wait([ended], timeout=0.1))[0])
            before, booked = booked, len(await sandbox.books.entries(sandbox.services.store))
            advance(booked - before)
    return booked


async def _replay(sandbox: Sandbox) -> None:
    _heading(3, "Look at the dead letters, fix the cause, and replay")
    dead_letters = await sandbox.app.dead_letters.list()
    for dead_letter in dead_letters:
        _say(
            f"{dead_letter.message_id} is a dead letter, {dead_letter.reason}: {dead_letter.error}",
            "yellow",
        )
        await sandbox.app.execute(*sandbox.books.approval(dead_letter.message_id or ""))
        await sandbox.app.dead_letters.replay(dead_letter.id)
    async with sandbox.draining(processes=1) as ended:
        await ended
    left = await sandbox.app.dead_letters.list()
    _say(f"Approved and replayed {len(dead_letters)}. Dead letters left: {len(left)}.")


async def _audit(
    sandbox: Sandbox, payments: Sequence[Payment], messages: Sequence[Payment]
) -> None:
    _heading(4, "Check the books")
    entries = Counter(await sandbox.books.entries(sandbox.services.store))
    balances = await sandbox.books.balances(sandbox.services.store)
    sent, due = _by_account(messages), _by_account(payments)
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("account")
    for heading in ("sent, with duplicates", "due", "booked", ""):
        table.add_column(heading, justify="right")
    wrong = 0
    for account in sorted(due.keys() | balances.keys()):
        amounts = sent[account], due[account], balances.get(account, 0)
        is_right = amounts[1] == amounts[2]
        wrong += not is_right
        verdict = Text("ok", "green") if is_right else Text("WRONG", "bold red")
        table.add_row(printable(account), *map(dollars, amounts), verdict)
    _console.print(Padding(table, (0, 0, 0, 3), expand=False))
    once = Counter(payment.id for payment in payments)
    lost, doubled = (once - entries).total(), (entries - once).total()
    _say(f"The ledger has {entries.total():,} entries: {lost} lost, {doubled} doubled.")
    if lost or doubled or wrong:
        raise SemelError(
            f"the books are wrong (lost: {lost}, doubled: {doubled}, wrong balances: {wrong}). "
            "Run `semel doctor` on these servers, and report this if it finds nothing."
        )


def _by_account(payments: Iterable[Payment]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for payment in payments:
        sums[payment.account] += payment.cents
    return sums


def _heading(number: int, text: str) -> None:
    _console.print(f"\n{number}. {text}", style="bold cyan")


def _say(text: str, style: str = "") -> None:
    _console.print(f"   {printable(text)}", style=style)
