"""What the page may ask. Each request is a struct, and is answered by `semel.operations`.

Payloads, headers and step results travel as text, because JavaScript would round their numbers.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar, get_args

from msgspec import Meta, Struct

from semel.api.dead_letter import DeadLetterDetail, LoggedStep
from semel.dashboard.monitor import Monitor
from semel.errors import Reason, UsageError
from semel.operations import dead_letters, handlers, inspection, outbox, steering, steps
from semel.operations.bodies import Body, payload_lines
from semel.operations.erase import erase
from semel.operations.groups import summary
from semel.operations.jsonable import as_json
from semel.operations.listing import listing
from semel.operations.replay import replay
from semel.operations.rewind import rewind
from semel.operations.selection import Selection, only_dead_letter
from semel.operations.status import promptly
from semel.runtime.services import Services

T = TypeVar("T")
S = TypeVar("S", bound=LoggedStep)

ROWS = 50
LONGEST_TEXT = 200_000
"""Characters of a payload that the page shows and edits."""


class Request(Struct, forbid_unknown_fields=True, kw_only=True):
    """A misspelt filter is refused: left out, it would select more than was meant."""

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        raise NotImplementedError


class Filtered(Request, kw_only=True):
    """About the messages that match these."""

    handler: str | None = None
    topic: str | None = None
    error: str | None = None
    since: str | None = None
    until: str | None = None

    def selection(self) -> Selection:
        filters = {name: getattr(self, name) for name in Filtered.__struct_fields__}
        return Selection(**filters, any_case=True)


class FilteredDeadLetters(Filtered, kw_only=True):
    reason: str | None = None
    group: str | None = None

    def selection(self) -> Selection:
        return replace(super().selection(), reason=self.reason, group=self.group)


class Chosen(FilteredDeadLetters, kw_only=True):
    """A change to dead letters, which must say outright if it means all of them."""

    ids: Sequence[str] = ()
    all: bool = False
    version: str | None = None

    def selection(self) -> Selection:
        selection = replace(super().selection(), ids=self.ids, version=self.version)
        if selection.is_everything and not self.all:
            raise UsageError('nothing is chosen. Give ids, a filter or "all".')
        return selection


class GetOverview(Request):
    after: float = 0

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return monitor.overview(self.after)


class ListGroups(FilteredDeadLetters):
    """Its `since` and `until` pin the selection, so that a bulk action takes nothing unseen."""

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        selection = self.selection().pinned(await services.store.now())
        groups = await summary(services, selection)
        return {
            "letter_count": sum(one.count for one in groups),
            "group_count": len(groups),
            "groups": groups[:ROWS],
            "handlers": sorted({one.handler for one in groups}),
            "present_reasons": sorted({one.reason for one in groups}),
            "page_size": ROWS,
            "since": selection.since,
            "until": selection.until,
            "reasons": get_args(Reason),
        }


class ListDeadLetters(FilteredDeadLetters):
    after_time: Annotated[datetime, Meta(tz=True)] | None = None
    after_id: Annotated[str, Meta(pattern=r"^([0-9a-f]{32})?\Z")] = ""
    skip: Annotated[int, Meta(ge=0)] = 0

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        after = (self.after_time, bytes.fromhex(self.after_id)) if self.after_time else None
        found = await dead_letters.following(services, self.selection(), after, ROWS + 1, self.skip)
        return _page(found)


class GetDeadLetter(Request):
    id: str

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        record = await only_dead_letter(await services.migrated_store(), self.id)
        detail = dead_letters.detail(services.definition, record, exact=True)
        headers = [(name, as_json(value)) for name, value in detail.headers.items()]
        return {
            "letter": replace(detail, body=b"", payload=None, headers={}, steps=()),
            "owns_record": record.content is not None,
            "size": len(detail.body),
            "headers": headers,
            "steps": list(map(_with_text, detail.steps)),
            **_payload(Body(services.definition, record), detail),
        }


class ListSteps(Request):
    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return _page(list(map(_with_text, await _first(steps.unresolved(services)))))


class ListOutbox(Request):
    refused: bool = False

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return _page(await _first(outbox.listing(services, refused=self.refused)))


class InspectMessage(Request):
    id: str
    topic: str | None = None

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        topics = [self.topic.strip()] if self.topic else ()
        for id in dict.fromkeys([self.id, self.id.strip()]):  # as from a copy and paste
            if found := await inspection.inspect(services, id, topics, stack=True):
                break
        return {
            "fates": [replace(one, steps=list(map(_with_text, one.steps))) for one in found],
            "need_topic": inspection.unsearchable(services),
        }


class ListMessages(Filtered):
    """Its `since` and `until` pin the selection, so that a bulk retry takes nothing unseen."""

    state: str | None = None
    limit: Annotated[int, Meta(ge=1, le=500)] = ROWS

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        selection = replace(self.selection(), limit=self.limit + 1)
        pinned = selection.pinned(await services.store.now())
        found = [one async for one in listing(services, selection, self.state)]
        return {**_page(found, self.limit), "since": pinned.since, "until": pinned.until}


class RetryMessages(Filtered):
    ids: Sequence[str] = ()
    dry_run: bool = False

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        selection = replace(self.selection(), ids=self.ids)
        if selection.is_everything:
            raise UsageError("nothing is chosen. Give ids or a filter.")
        return await steering.retry(services, selection, dry_run=self.dry_run)


class AbortMessage(Request):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    """That of one record."""

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return (await steering.abort(services, Selection([self.id])))[0]


class PauseHandler(Request):
    handler: str

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return {"changed": await promptly("store", handlers.pause(services, self.handler))}


class ResumeHandler(Request):
    handler: str

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return {"changed": await promptly("store", handlers.resume(services, self.handler))}


class ReplayDeadLetters(Chosen):
    force: bool = False
    as_id: str | None = None

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return await replay(services, self.selection(), force=self.force, as_id=self.as_id)


class DiscardDeadLetters(Chosen):
    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return {"count": await dead_letters.discard(services, self.selection())}


class EditDeadLetter(Request):
    id: str
    text: str
    version: str | None = None

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        store = await services.migrated_store()
        dead_letter = await only_dead_letter(store, self.id, version=self.version)
        envelope = Body(services.definition, dead_letter).with_document(self.text.encode())
        await dead_letters.save_edit(services, dead_letter, envelope)
        return {}


class ResolveStep(Request):
    id: str
    step: str
    verdict: Literal["applied", "not-applied", "keep"]
    result: str = ""
    version: str | None = None

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        verdicts: dict[str, steps.Verdict] = {
            "applied": steps.Applied(self.result.encode()),
            "not-applied": steps.NeverApplied(),
            "keep": steps.Keep(),
        }
        verdict = verdicts[self.verdict]
        return await steps.resolve(services, self.id, self.step, verdict, version=self.version)


class RewindHandler(Request):
    handler: str
    to: str
    dry_run: bool = False

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return await rewind(services, self.handler, self.to, dry_run=self.dry_run)


class EraseText(Request):
    """Its dry run counts as a change too, which keeps the text out of every URL."""

    containing: str
    discard: bool = False
    dry_run: bool = False

    async def answer(self, services: Services, monitor: Monitor) -> Any:
        return await erase(services, self.containing, discard=self.discard, dry_run=self.dry_run)


QUESTIONS: dict[str, type[Request]] = {
    "overview": GetOverview,
    "groups": ListGroups,
    "letters": ListDeadLetters,
    "letter": GetDeadLetter,
    "steps": ListSteps,
    "outbox": ListOutbox,
    "message": InspectMessage,
    "messages": ListMessages,
}
"""By the name of their route, under /api/."""
CHANGES: dict[str, type[Request]] = {
    "pause": PauseHandler,
    "resume": ResumeHandler,
    "retry": RetryMessages,
    "abort": AbortMessage,
    "replay": ReplayDeadLetters,
    "discard": DiscardDeadLetters,
    "edit": EditDeadLetter,
    "resolve": ResolveStep,
    "rewind": RewindHandler,
    "erase": EraseText,
}


async def _first(items: AsyncIterator[T]) -> list[T]:
    """A page of them, and one more if there is one."""
    found = []
    async for item in items:
        found.append(item)
        if len(found) > ROWS:
            break
    return found


def _page(found: Sequence[Any], size: int = ROWS) -> dict[str, Any]:
    return {"items": found[:size], "more": len(found) > size}


def _with_text(step: S) -> S:
    has_result = step.result is not None or step.state == "done"
    return replace(step, result=as_json(step.result)[:LONGEST_TEXT] if has_result else None)


def _payload(body: Body, detail: DeadLetterDetail) -> dict[str, Any]:
    """Its text, and why the page cannot edit it if it cannot."""
    try:
        text, locked = body.document().decode(), None
    except UsageError:
        shown = detail.payload[:LONGEST_TEXT] if type(detail.payload) is bytes else detail.payload
        text, locked = "\n".join(payload_lines(shown)), "It holds binary data"
    if "\r" in text:
        locked = locked or "A browser would change its line ends"
    if len(text) > LONGEST_TEXT:
        locked = f"Only its first {LONGEST_TEXT:,} characters are shown"
    return {"text": text[:LONGEST_TEXT], "locked": locked}
