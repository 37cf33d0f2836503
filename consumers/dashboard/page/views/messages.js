// Messages that are running, waiting or scheduled.

import { get } from "../api.js";
import { directly } from "../dialogs.js";
import { AGES, described, filterForm, filtersIn, isFiltered, noMatch } from "../filters.js";
import { number } from "../format.js";
import {
  badge,
  brief,
  button,
  code,
  detail,
  empty,
  footnote,
  heading,
  link,
  messageLink,
  panel,
  refresh,
  table,
  time,
} from "../parts.js";
import { retryAll, steer } from "../steering.js";

const FILTERS = ["state", "handler", "topic", "error", "since"];
const STATES = ["running", "waiting", "scheduled"];
const MOST_ROWS = 500;

export async function messages(query, reload, handlers) {
  const filters = filtersIn(query, FILTERS);
  const { items, more, since, until } = await get("messages", { ...filters, limit: query.limit });
  // Only what was waiting when this was loaded, however late the button is pressed.
  const chosen = { ...filters, state: undefined, since, until };
  const about = [
    ["Handler", filters.handler ?? "any"],
    ...described(filters, chosen, "Began waiting"),
  ];
  const mayHaveWaiting = items.some((one) => one.state === "waiting") || (more && !filters.state);
  const retryThem = directly(() => retryAll(chosen, about, reload));
  return [
    heading(
      "Messages",
      "Running, waiting and scheduled messages. Those still in the broker are not listed.",
      refresh(reload),
      mayHaveWaiting && button("Retry waiting messages", retryThem, { class: "primary" }),
    ),
    filterForm("messages", filters, [
      ["State", "state", STATES],
      ["Handler", "handler", handlers.map((one) => one.name)],
      ["Since", "since", AGES, "Any time"],
      ["Topic", "topic"],
      ["Error contains", "error"],
    ]),
    panel(
      items.length
        ? listing(items, reload)
        : isFiltered(filters)
          ? noMatch("messages", filters, "message")
          : empty("No unfinished messages", "To find a message that is done, search for its id."),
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

/** A timer has no record yet, so only its message's id finds it. */
const name = ({ id, message_id, state, topic }) => [
  messageLink({ id: state === "scheduled" ? message_id : id, message_id }),
  detail(topic),
];

function next({ state, deadline, due_at, order_key }) {
  if (deadline) return ["timeout ", time(deadline)];
  if (due_at) return ["due ", time(due_at)];
  return state === "waiting" && ["behind others", detail(code(order_key))];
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
