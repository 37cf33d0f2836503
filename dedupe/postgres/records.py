"""Claims and parks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from semel.dedupe.decisions import conflicts, new_life, refusal
from semel.dedupe.model import Arrival, Claim, Park, Record, Seen, Step, Ticket
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.ordering import PostgresLanes
from semel.dedupe.postgres.rows import columns, value_of
from semel.dedupe.texts import id_bytes, storable

Answers = dict[bytes, Claim | Seen]


class PostgresRecords:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._lanes = PostgresLanes(database)
        self._sql = database.scripts(__file__)
        self._own = self._sql["own"].replace("{keys}", "$3::bytea[]")
        self._take = self._sql["own"].replace("{keys}", f"array({self._sql['choose']})")

    async def claim(self, ticket: Ticket, arrivals: Sequence[Arrival]) -> list[Claim | Seen]:
        answers: Answers = {}
        # The second round is for records that were expired, or were purged under our hands.
        while undecided := {each.key: each for each in arrivals if each.key not in answers}:
            answers |= await self._claim_unlocked(ticket, undecided)
            if contested := {key: each for key, each in undecided.items() if key not in answers}:
                async with self._db.transaction() as connection:
                    answers |= await self._claim_locked(connection, ticket, contested)
        return [answers[each.key] for each in arrivals]

    async def _claim_unlocked(self, ticket: Ticket, arrivals: dict[bytes, Arrival]) -> Answers:
        """Decide what one statement can: new messages, and copies of those no longer running."""
        asked = columns(
            (key, each.handler, id_bytes(each.message_id), each.content)
            for key, each in arrivals.items()
        )
        existing = await self._db.fetch(
            self._sql["create"], self._db.app, ticket.worker, ticket.token, *asked
        )
        answers: Answers = {key: new_life(ticket, each) for key, each in arrivals.items()}
        for key, state, content in existing:
            del answers[key]
            # A running record is left undecided, since only under its lock can it be judged.
            if state not in (None, "running"):
                is_conflict = conflicts(arrivals[key], content)
                answers[key] = Seen.CONFLICT if is_conflict else Seen.DUPLICATE
        return answers

    async def _claim_locked(
        self, connection: Connection, ticket: Ticket, arrivals: dict[bytes, Arrival]
    ) -> Answers:
        """Decide the running records, and delete the expired ones for the next round."""
        answers: Answers = {}
        expired, abandoned, rehashed = [], [], []
        locked = [key for (key,) in await connection.fetch(self._sql["lock"], list(arrivals))]
        for key, is_expired, state, content, *standing in await connection.fetch(
            self._sql["judge"], ticket.worker, ticket.token, ticket.held, locked
        ):
            if is_expired:
                expired.append(key)
            elif seen := refusal(arrivals[key], state, content, *standing):
                answers[key] = seen
            else:
                abandoned.append(key)
                if conflicts(arrivals[key], content):
                    rehashed.append((key, arrivals[key].content))
        if rehashed:
            await connection.execute(self._sql["set_content"], *columns(rehashed))
        if expired:
            await connection.execute(self._sql["delete"], expired)
        running = [key for key, seen in answers.items() if seen is Seen.RUNNING]
        if running := [key for key in running if arrivals[key].envelope]:
            envelopes = [arrivals[key].envelope for key in running]
            await connection.execute(self._sql["hand_over"], running, envelopes)
        if abandoned:
            for row in await connection.fetch(self._own, ticket.worker, ticket.token, abandoned):
                answers[row["key"]] = value_of(Claim, row)
        return answers

    async def take(self, ticket: Ticket, room: Mapping[str, int], ahead: float = 0) -> list[Claim]:
        asker = ticket.worker, ticket.token, ticket.held, self._db.app
        rows = await self._db.fetch(self._take, *asker, list(room), list(room.values()), ahead)
        return [value_of(Claim, row) for row in rows]

    async def expose(self, claims: Sequence[Claim], exposed: bool) -> None:
        if fences := columns(sorted((claim.key, claim.token) for claim in claims)):
            await self._db.fetch(self._sql["expose"], *fences, exposed)

    async def park(self, parks: Sequence[Park]) -> list[bool]:
        parked = await self._park([park for park in parks if not park.leaves_lane], leaving=False)
        parked |= await self._park([park for park in parks if park.leaves_lane], leaving=True)
        return [(park.claim.key, park.claim.token) in parked for park in parks]

    async def _park(self, parks: Sequence[Park], leaving: bool) -> set[tuple[bytes, int]]:
        if not parks:
            return set()
        arrays = columns(
            (
                *(park.claim.key, park.claim.token, storable(park.topic), park.envelope),
                *(park.attempts, park.deaths, park.history, storable(park.error), park.reason),
                *(park.delay, park.deferred),
            )
            for park in sorted(parks, key=lambda park: park.claim.key)
        )
        claims = [park.claim for park in parks] if leaving else []
        rows = await self._lanes.leave(claims, self._sql["park"], *arrays, leaving)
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
