// What happened to one message, in every handler.

import { get } from "../api.js";
import { h } from "../dom.js";
import {
  actions,
  badge,
  block,
  card,
  code,
  deadLetterLink,
  empty,
  facts,
  failures,
  field,
  go,
  heading,
  messageLink,
  muted,
  panel,
  prose,
  refresh,
  table,
  time,
} from "../parts.js";
import { steer } from "../steering.js";
import { stepColumns } from "./steps.js";

export async function message({ id = "", topic }, reload) {
  const { fates: statuses, need_topic } = await get("message", { id, topic });
  return [
    heading(
      ["Message ", code(statuses[0]?.message_id ?? id)],
      "What happened to this message in each handler.",
      refresh(reload),
    ),
    need_topic.length > 0 && topicForm(id, topic, need_topic),
    statuses.length
      ? statuses.map((status) => statusCard(status, reload))
      : panel(
          empty(
            "No handler has a record of it",
            "It has yet to arrive, was not wanted by when=, has expired, was a timer that was ",
            "cancelled, or was discarded before it got a record. An id must match whole, in ",
            "upper and lower case.",
          ),
        ),
  ];
}

function topicForm(id, topic, handlers) {
  const input = h("input", { id: "topic", value: topic });
  const onsubmit = (event) => {
    event.preventDefault();
    go("message", { id, topic: input.value || null });
  };
  return h(
    "form",
    { class: "filters", onsubmit },
    field(`Topic, to look in ${handlers.join(", ")} too`, input),
    actions(h("button", {}, "Look")),
  );
}

const alias = (id) => h("div", {}, messageLink({ id, message_id: id }));

/** A record is also done once its dead letter was discarded, or replayed under another id. */
const outcomeOf = ({ state, reason, claim }) => (state === "done" && reason) || claim || state;

const stack = (run) =>
  h(
    "details",
    { open: true },
    h("summary", {}, h("strong", {}, "Where the handler is"), muted(time(run.seen_at))),
    block(run.stack.join("\n"), "Stack"),
  );

function statusCard(status, reload) {
  const { held_by: first, run } = status;
  return card(
    [status.handler, " ", badge(outcomeOf(status))],
    status.state === "dead"
      ? deadLetterLink(status, "Open the dead letter")
      : steer(status, reload),
    facts([
      ["Since", time(status.since)],
      ["Topic", status.topic],
      ["Reason", status.state === "done" ? null : status.reason],
      ["Error", prose(status.error)],
      ["Attempts", status.attempts],
      ["Worker", status.worker],
      ["Began", time(run?.began_at)],
      ["Deadline", time(run?.deadline)],
      ["Batch of", run?.size > 1 ? run.size : null],
      ["Replayed as", status.replayed_as.length ? status.replayed_as.map(alias) : null],
      ["Ordering key", status.order_key && code(status.order_key)],
      ["Blocked by", first && messageLink(first)],
      ["Next run", time(status.due_at)],
      ["Expires", status.state === "done" ? (time(status.expires_at) ?? "never") : null],
    ]),
    run?.stack && stack(run),
    failures(status.history),
    status.steps.length > 0 &&
      table(
        status.steps,
        stepColumns(() => status, reload),
      ),
  );
}
