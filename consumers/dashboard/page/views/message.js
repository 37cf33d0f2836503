// What happened to one message, in every handler.

import { get } from "../api.js";
import { h } from "../dom.js";
import {
  actions,
  badge,
  button,
  card,
  code,
  empty,
  facts,
  failures,
  field,
  go,
  heading,
  link,
  messageId,
  table,
  time,
} from "../parts.js";
import { stepColumns } from "./steps.js";

export async function message({ id = "", topic }, reload) {
  const { fates, need_topic } = await get("message", { id, topic });
  return [
    heading(
      ["Message ", code(fates[0]?.message_id ?? id)],
      "What each handler has on record.",
      button("Refresh", reload, { id: "refresh" }),
    ),
    need_topic.length > 0 && topicForm(id, topic, need_topic),
    fates.length
      ? fates.map((fate) => fateCard(fate, reload))
      : card(
          null,
          null,
          empty(
            "No handler has a record of it",
            "It has yet to arrive, was not wanted by when=, or has expired; or its id is another.",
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

const alias = (id) => h("div", {}, link("message", { id }, messageId(id)));

function fateCard(fate, reload) {
  const { held_by: head } = fate;
  return card(
    [fate.handler, " ", badge(fate.state)],
    fate.state === "dead" && link("letter", { id: fate.id }, "Open the dead letter"),
    facts([
      ["Since", time(fate.since)],
      ["Topic", fate.topic],
      ["Reason", fate.reason],
      ["Error", fate.error],
      ["Attempts", fate.attempts],
      ["Worker", fate.worker],
      ["Replayed as", fate.replayed_as.length ? fate.replayed_as.map(alias) : null],
      ["Order key", fate.order_key],
      ["Held by", head && link("message", { id: head.id }, messageId(head.message_id))],
      ["Next run", time(fate.due_at)],
      ["Expires", fate.state === "done" ? (time(fate.expires_at) ?? "never") : null],
    ]),
    failures(fate.history),
    fate.steps.length > 0 &&
      table(
        fate.steps,
        stepColumns(() => fate.id, reload),
      ),
  );
}
