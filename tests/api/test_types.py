"""What a user's `mypy --strict` makes of semel."""

import subprocess
import sys

from tests.processes import ROOT

# Under --strict an ignore that is not needed is an error, so each of them proves a complaint.
PROGRAM = """
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, assert_type

import semel
from semel import App, Batch, BatchContext, Context, DeadLetter, Router
from semel import SyncBatchContext, SyncContext

@dataclass
class Services:
    rate: int

app, router = App("shop", propagate=["correlation_id"]), Router(timeout=5)

@router.lifespan
async def services(app: App) -> AsyncIterator[Services]:
    yield Services(1)

@router.middleware
async def bare(ctx: Context, call_next: Callable[[Context], Awaitable[None]]) -> None:
    assert_type(ctx.state, Any)
    await call_next(ctx)

def others(a: SyncContext, b: BatchContext, c: SyncBatchContext) -> None:
    assert_type((a.state, b.state, c.state), tuple[Any, Any, Any])

def takes_any(ctx: Context, other: Context[object]) -> None: ...

@router.handler("a")
async def awaiting(order: str, ctx: Context[Services]) -> None:
    assert_type(ctx.state, Services)
    assert_type(ctx.handler, str)
    takes_any(ctx, ctx)
    ctx.state.missing  # type: ignore[attr-defined]
    assert_type(await ctx.step("a", str, returns=Services, idempotent=True), Services)
    assert_type(await ctx.step("b", str, returns=list[int]), list[int])
    assert_type(await ctx.step("c", str), Any)
    await ctx.step("d", str, returns=int | None)
    await ctx.step("e", str, returns=int, idempotnt=True)  # type: ignore[call-overload]

@router.handler("b")
def blocking(order: str, c: "semel.SyncContext[Services]") -> None:
    assert_type(c.state, Services)
    assert_type(c.step("a", str, returns=Services), Services)

@router.handler("c", batch=Batch())
async def many(orders: list[str], c: BatchContext[Services]) -> None:
    assert_type(c.state, Services)

@router.handler("d", batch=Batch())
def many_blocking(orders: list[str], c: SyncBatchContext[Services]) -> None:
    assert_type(c.state, Services)

@app.on_dead
def alert(dead_letter: DeadLetter) -> None:
    assert_type(dead_letter.message, semel.Message)
    assert_type(dead_letter.exception, BaseException | None)

app.include(router)
"""


def test_contexts_and_steps_are_typed_and_a_bare_context_still_passes(tmp_path):
    exec(compile(PROGRAM, "shop.py", "exec"), {"__name__": __name__})
    (tmp_path / "shop.py").write_text(PROGRAM)
    # From the root, to share the cache that `make lint` has filled.
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "shop.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
