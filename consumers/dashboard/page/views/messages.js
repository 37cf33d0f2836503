// Messages that are running, waiting or scheduled.

import { get } from "../api.js";
import { directly } from "../dialogs.js";
import { h } from "../dom.js";
import { filterForm } from "../filters.js";
import { number } from "../format.js";
import {
  badge,
  brief,
  button,
  card,
  code,
  detail,
  empty,
  footnote,
  heading,
  link,
  messageId,
  table,
  time,
} from "../parts.js";
import { retryAll, steer } from "../steering.js";

const STATES = ["running", "waiting", "scheduled"];
const MOST_ROWS = 500;

export async function messages({ state, handler, topic, error, limit }, reload, status) {
  const filters = { state, handler, topic, error };
  const { items, more, until } = await get("messages", { ...filters, limit });
  // Only what was waiting when this was loaded, however late the button is pressed.
  const chosen = { handler, topic, error, until };
  const about = [
    ["Handler", handler ?? "any"],
    ["Topic", topic],
    ["Error contains", error],
    ["Waiting since before", new Date(until).toLocaleString()],
  ];
  const retryThem = directly(() => retryAll(chosen, about, reload));
  return [
    heading(
      "Messages",
      "Those that are running, waiting or scheduled. The backlog is still in the broker.",
      button("Refresh", reload, { id: "refresh" }),
      items.some((one) => one.state === "waiting") &&
        button("Retry the waiting", retryThem, { class: "primary" }),
    ),
    filterForm("messages", filters, [
      ["State", "state", STATES],
      ["Handler", "handler", status?.handlers.map((one) => one.name) ?? []],
      ["Topic", "topic"],
      ["Error contains", "error"],
    ]),
    card(
      null,
      null,
      items.length
        ? listing(items, reload)
        : empty("No such messages", "Done messages can be found by their id."),
      more && rest(filters, items.length),
    ),
  ];
}

const rest = (filters, shown) =>
  footnote(
    `There are more than these ${number(shown)}. `,
    shown < MOST_ROWS
      ? link("messages", { ...filters, limit: MOST_ROWS }, `Show ${MOST_ROWS}`)
      : [code("semel list --all"), " shows them."],
  );

function name({ id, message_id, state, topic }) {
  const query = { id: state === "scheduled" ? message_id : id };
  return [link("message", query, messageId(message_id)), detail(topic)];
}

function next({ state, deadline, due_at, order_key }) {
  if (deadline) return ["timeout ", time(deadline)];
  if (due_at) return ["due ", time(due_at)];
  return state === "waiting" && h("span", {}, "behind others of ", code(order_key));
}

const listing = (items, reload) =>
  table(items, [
    ["Message", name, "wide"],
    ["Handler", (one) => one.handler],
    ["State", (one) => [badge(one.claim ?? one.state), detail(time(one.since))]],
    ["Attempts", (one) => number(one.attempts), "figure"],
    ["Next", next],
    ["Last error", (one) => one.error && brief(one.error), "wide"],
    ["", (one) => steer(one, reload), "figure"],
  ]);
