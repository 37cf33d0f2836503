"""A message's record: claiming, rescheduling and finding it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from semel.dedupe.formats import id_bytes, storable
from semel.dedupe.model import (
    Claim,
    Claimant,
    ClaimRefusal,
    ClaimRequest,
    Record,
    Reschedule,
    Step,
    conflicts,
    new_life,
    refusal,
)
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.rows import columns, value_of

Answers = dict[bytes, Claim | ClaimRefusal]


class PostgresRecords:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._ordering = PostgresOrdering(database)
        self._sql = database.scripts(__file__)
        self._own = self._sql["own"].replace("{keys}", "$3::bytea[]")
        self._take = self._sql["own"].replace("{keys}", f"array({self._sql['choose']})")

    async def claim(
        self, claimant: Claimant, requests: Sequence[ClaimRequest]
    ) -> list[Claim | ClaimRefusal]:
        answers: Answers = {}
        # The second round is for records that were expired, or were purged under our hands.
        while undecided := {each.key: each for each in requests if each.key not in answers}:
            answers |= await self._claim_unlocked(claimant, undecided)
            if contested := {key: each for key, each in undecided.items() if key not in answers}:
                async with self._db.transaction() as connection:
                    answers |= await self._claim_locked(connection, claimant, contested)
        return [answers[each.key] for each in requests]

    async def _claim_unlocked(
        self, claimant: Claimant, requests: dict[bytes, ClaimRequest]
    ) -> Answers:
        """Decide what one statement can: new messages, and copies of those no longer running."""
        asked = columns(
            (key, each.handler, id_bytes(each.message_id), each.content)
            for key, each in requests.items()
        )
        existing = await self._db.fetch(
            self._sql["create"], self._db.app, claimant.worker, claimant.token, *asked
        )
        answers: Answers = {key: new_life(claimant, each) for key, each in requests.items()}
        for key, state, content in existing:
            del answers[key]
            # A running record is left undecided, since only under its lock can it be judged.
            if state not in (None, "running"):
                is_conflict = conflicts(requests[key], content)
                answers[key] = ClaimRefusal.CONFLICT if is_conflict else ClaimRefusal.DUPLICATE
        return answers

    async def _claim_locked(
        self, connection: Connection, claimant: Claimant, requests: dict[bytes, ClaimRequest]
    ) -> Answers:
        """Decide the running records, and delete the expired ones for the next round."""
        answers: Answers = {}
        expired, abandoned, rehashed = [], [], []
        locked = [key for (key,) in await connection.fetch(self._sql["lock"], list(requests))]
        for key, is_expired, state, content, *standing in await connection.fetch(
            self._sql["judge"], claimant.worker, claimant.token, claimant.held, locked
        ):
            if is_expired:
                expired.append(key)
            elif refused := refusal(requests[key], state, content, *standing):
                answers[key] = refused
            else:
                abandoned.append(key)
                if conflicts(requests[key], content):
                    rehashed.append((key, requests[key].content))
        if rehashed:
            await connection.execute(self._sql["set_content"], *columns(rehashed))
        if expired:
            await connection.execute(self._sql["delete"], expired)
        running = [key for key, refused in answers.items() if refused is ClaimRefusal.RUNNING]
        if running := [key for key in running if requests[key].envelope]:
            envelopes = [requests[key].envelope for key in running]
            await connection.execute(self._sql["hand_over"], running, envelopes)
        if abandoned:
            for row in await connection.fetch(
                self._own, claimant.worker, claimant.token, abandoned
            ):
                answers[row["key"]] = value_of(Claim, row)
        return answers

    async def take(
        self,
        claimant: Claimant,
        room: Mapping[str, int],
        *,
        ahead: float = 0,
        since: float | None = None,
    ) -> list[Claim]:
        asker = claimant.worker, claimant.token, claimant.held, self._db.app
        wanted = list(room), list(room.values()), ahead, since
        rows = await self._db.fetch(self._take, *asker, *wanted)
        return [value_of(Claim, row) for row in rows]

    async def count_crashes(self, claims: Sequence[Claim], counts: bool) -> None:
        if fences := columns(sorted((claim.key, claim.token) for claim in claims)):
            await self._db.fetch(self._sql["count_crashes"], *fences, counts)

    async def reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        rescheduled: set[tuple[bytes, int]] = set()
        for leaving in False, True:
            if some := [one for one in reschedules if one.leaves_ordering_key == leaving]:
                rescheduled |= await self._reschedule(some, leaving)
        return [(one.claim.key, one.claim.token) in rescheduled for one in reschedules]

    async def _reschedule(
        self, reschedules: Sequence[Reschedule], leaving: bool
    ) -> set[tuple[bytes, int]]:
        arrays = columns(
            (
                *(one.claim.key, one.claim.token, storable(one.topic), one.envelope),
                *(one.attempts, one.crashes, one.history, storable(one.error), one.reason),
                *(one.delay, one.deferred, one.cause),
            )
            for one in sorted(reschedules, key=lambda one: one.claim.key)
        )
        claims = [one.claim for one in reschedules] if leaving else []
        rows = await self._ordering.leave(claims, self._sql["reschedule"], *arrays, leaving)
        return {(key, token) for key, token in rows}

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        rows = await self._db.fetch(self._sql["find"], self._db.app, keys)
        steps = defaultdict(list)
        for key, life, *step in await self._db.fetch(self._sql["find_steps"], keys):
            steps[key, life].append(Step(*step))
        return [value_of(Record, row, steps=tuple(steps[row["key"], row["life"]])) for row in rows]

    async def purge(self, limit: int) -> int:
        [(count,)] = await self._db.fetch(self._sql["purge"], self._db.app, limit)
        return int(count)
