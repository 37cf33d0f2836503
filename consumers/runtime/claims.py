"""The claims that this worker holds, and its requests to get and give up more."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import count, groupby
from operator import itemgetter
from typing import TypeVar

from msgspec.structs import replace

from semel.dedupe.contract import Ordering, Orphans, Records
from semel.dedupe.model import Claim, Claimant, ClaimRefusal, ClaimRequest, Reschedule
from semel.drivers.reconnect import BatchRequest, Reconnector
from semel.errors import UnknownError
from semel.runtime.batcher import Batcher
from semel.runtime.heartbeat import Heartbeat
from semel.runtime.tasks import Spawn

Answers = TypeVar("Answers", bound=Sequence[Claim | ClaimRefusal])


class Claims:
    def __init__(
        self, records: Records, reconnector: Reconnector, heartbeat: Heartbeat, spawn: Spawn
    ) -> None:
        self._records = records
        self._reconnector = reconnector
        self._heartbeat = heartbeat
        self.on_rejoin: list[Callable[[], Awaitable[None]]] = []
        """Awaited before the first claim after this worker was declared dead. Each is one try."""
        self._rejoins = 0
        self._tokens = count(secrets.randbits(52))
        self._asking: set[int] = set()
        self._held: dict[int, tuple[Claim, str]] = {}
        """By `id()` of the claim, with the worker id that it was granted to; none once revoked."""
        self._reschedules = Batcher(BatchRequest(reconnector, records.reschedule), spawn)
        self._crash_counts = Batcher(self._count_crashes_of_all, spawn)

    async def claim(self, requests: list[ClaimRequest]) -> list[Claim | ClaimRefusal]:
        """One try. At most one request for a key may be under way."""
        return await self._ask(partial(self._records.claim, requests=requests))

    async def take(self, room: Mapping[str, int], since: float | None) -> list[Claim]:
        take = partial(self._records.take, room=room, since=since)
        return await self._reconnector.call(partial(self._ask, take))

    async def behind(
        self, ordering: Ordering, firsts: list[Claim], each: int, most: int
    ) -> list[Claim]:
        """As `Ordering.behind`. They are held like the claims that cover them."""
        claims = await self._reconnector.call(partial(ordering.behind, firsts, each, most))
        workers = {first.ordering_key: self._held[id(first)][1] for first in firsts}
        self._held |= {id(one): (one, workers[one.ordering_key]) for one in claims}
        return claims

    async def reschedule(self, reschedule: Reschedule) -> bool:
        size = len(reschedule.envelope) + len(reschedule.history or b"")
        while isinstance(answer := await self._reschedules.submit(reschedule, size), UnknownError):
            # The message must be kept, so try without the texts that the store may have refused.
            error = (
                reschedule.error and f"its error could not be stored: {ascii(str(answer))[1:-1]}"
            )
            reschedule = replace(
                reschedule, topic=ascii(reschedule.topic)[1:-1][:1000], error=error
            )
        return answer

    def count_crashes(self, claim: Claim, counts: bool = True) -> Awaitable[None]:
        """Say whether, from now on, this worker's crash counts against the claim."""
        return self._crash_counts.submit(([claim], counts))

    def count_no_crash(self) -> asyncio.Future[None]:
        """This worker has been told to stop, so its end is no message's fault."""
        return self._crash_counts.submit(([claim for claim, _ in self._held.values()], False))

    async def are_current(self, claims: Sequence[Claim]) -> bool:
        """False if this worker has been declared dead since it got them, or any is revoked."""
        worker = await self._heartbeat.identity()
        return all(self._held[id(claim)][1] == worker for claim in claims)

    def is_surely_current(self, claim: Claim) -> bool:
        return self._held[id(claim)][1] == self._heartbeat.proven_identity()

    def holds_any(self, handlers: Sequence[str]) -> bool:
        """Safe from any thread."""
        return any(claim.handler in handlers for claim, _ in self._held.copy().values())

    def current(self) -> dict[int, Claim]:
        """Those that are surely current, by `id()`."""
        worker = self._heartbeat.proven_identity()
        return {at: claim for at, (claim, owner) in self._held.items() if owner == worker}

    def revoke(self, claims: Sequence[Claim]) -> dict[int, Claim]:
        """Let none of these start. Returns those that were surely current until now, by `id()`."""
        current = self.current()
        revoked = {id(claim): claim for claim in claims if id(claim) in current}
        self._held |= {at: (claim, "") for at, claim in revoked.items()}
        return revoked

    def let_go(self, claim: Claim) -> None:
        del self._held[id(claim)]

    async def disown_the_rest(self, orphans: Orphans) -> None:
        """Give up whatever the store has in this worker's name, and the worker does not hold."""
        claimant = self._claimant(await self._heartbeat.identity())
        await self._reconnector.call(partial(orphans.disown, claimant))

    def _claimant(self, worker: str) -> Claimant:
        held = self._asking | {claim.token for claim, _ in self._held.values()}
        return Claimant(worker, next(self._tokens), list(held))

    async def _ask(self, request: Callable[[Claimant], Awaitable[Answers]]) -> Answers:
        worker = await self._heartbeat.identity()
        if (rejoins := self._heartbeat.rejoins) != self._rejoins:
            for catch_up in self.on_rejoin:
                await catch_up()
            self._rejoins = rejoins
        claimant = self._claimant(worker)
        # If the reply is lost, the token ends up not held, which frees what it was granted.
        self._asking.add(claimant.token)
        try:
            answers = await request(claimant)
        finally:
            self._asking.remove(claimant.token)
        self._held |= {id(one): (one, worker) for one in answers if isinstance(one, Claim)}
        return answers

    async def _count_crashes_of_all(self, changes: list[tuple[list[Claim], bool]]) -> list[None]:
        for counts, run in groupby(changes, itemgetter(1)):
            if claims := [claim for some, _ in run for claim in some]:
                await self._reconnector.call(partial(self._records.count_crashes, claims, counts))
        return [None] * len(changes)
