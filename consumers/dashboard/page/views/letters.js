// Dead letters: filtered, in groups, and a page at a time.

import { get } from "../api.js";
import { discard, replay } from "../changes.js";
import { fill, h } from "../dom.js";
import { counted, number } from "../format.js";
import {
  actions,
  address,
  badge,
  brief,
  button,
  card,
  empty,
  failure,
  field,
  footnote,
  go,
  heading,
  letterLink,
  link,
  muted,
  table,
  time,
} from "../parts.js";

const FILTERS = ["handler", "topic", "reason", "error", "whole_error", "since"];
const AGES = [
  ["15m", "Last 15 minutes"],
  ["1h", "Last hour"],
  ["1d", "Last day"],
  ["7d", "Last week"],
];
const FIRST_GROUPS = 6;

export async function letters(query, reload, status) {
  const filters = Object.fromEntries(
    Object.entries(query).filter(([name]) => FILTERS.includes(name)),
  );
  const isFiltered = Object.keys(filters).length > 0;
  const summary = await get("groups", filters);
  // Only what was dead when this was loaded, however late a button is pressed.
  const pinned = { ...filters, since: summary.since, until: summary.until };
  const count = summary.letter_count;
  const mayBePartial =
    summary.group_count > summary.groups.length || summary.groups.some(isPartial);
  const handlers = status?.handlers.map((one) => one.name) ?? [];
  const all = `${isFiltered ? "these" : "all"} ${number(count)}`;
  return [
    heading(
      "Dead letters",
      "Messages that no retry could help. Each stays until it is replayed or discarded.",
      button("Refresh", reload, { id: "refresh" }),
      count > 0 && [
        button(`Discard ${all}`, () => discard(pinned, count, reload), { class: "bad" }),
        button(`Replay ${all}`, () => replay(pinned, count, reload, { mayBePartial }), {
          class: "primary",
        }),
      ],
    ),
    (count > 0 || isFiltered) && filterForm(filters, handlers, summary.reasons),
    count
      ? [groups(summary, filters, pinned, reload), await pages(pinned, count)]
      : card(
          null,
          null,
          isFiltered
            ? empty("No dead letter matches", link("letters", {}, "Clear the filters"))
            : empty("No dead letters", "Every message so far has been handled, or is on its way."),
        ),
  ];
}

const isPartial = (group) => group.reason === "partial";

function filterForm(filters, handlers, reasons) {
  const apply = (event) => {
    event.preventDefault();
    const given = [...new FormData(form)].filter(([, value]) => value);
    go("letters", Object.fromEntries(given));
  };
  const select = (name, any, choices) => {
    const labels = new Map([["", any], ...choices]);
    const value = filters[name] ?? "";
    if (!labels.has(value)) labels.set(value, value);
    return h(
      "select",
      { id: name, name, onchange: apply },
      [...labels].map(([each, label]) =>
        h("option", { value: each, selected: each === value }, label),
      ),
    );
  };
  const input = (name) => h("input", { id: name, name, value: filters[name], autocomplete: "off" });
  const plain = (names) => names.map((name) => [name, name]);
  const form = h(
    "form",
    { class: "filters", role: "search", "aria-label": "Filters", onsubmit: apply },
    field("Handler", select("handler", "Any", plain(handlers))),
    field("Reason", select("reason", "Any", plain(reasons))),
    field("Died", select("since", "Any time", AGES)),
    field("Topic", input("topic")),
    "whole_error" in filters
      ? field("Error is", input("whole_error"))
      : field("Error contains", input("error")),
    actions(
      h("button", {}, "Filter"),
      Object.keys(filters).length > 0 && link("letters", {}, "Clear"),
    ),
  );
  return form;
}

function groups(summary, filters, pinned, reload) {
  const only = ({ handler, reason, error }) => ({
    handler,
    reason,
    error: null,
    whole_error: error,
  });
  const buttons = (group) => {
    const chosen = { ...pinned, ...only(group) };
    return actions(
      button("Discard", () => discard(chosen, group.count, reload)),
      button("Replay", () =>
        replay(chosen, group.count, reload, { mayBePartial: isPartial(group) }),
      ),
    );
  };
  const largest = (shown) => [
    table(summary.groups.slice(0, shown), [
      ["Count", (one) => h("strong", {}, number(one.count)), "figure"],
      ["Handler", (one) => one.handler],
      ["Reason", (one) => badge(one.reason)],
      [
        "Error",
        (one) =>
          h("a", { href: address("letters", { ...filters, ...only(one) }) }, brief(one.error)),
        "wide",
      ],
      ["First", (one) => time(one.first)],
      ["Last", (one) => time(one.last)],
      ["", buttons, "figure"],
    ]),
    summary.group_count > shown &&
      footnote(
        `These are the ${shown} largest. `,
        shown < summary.groups.length
          ? button("Show more", () => fill(body, largest(summary.groups.length)))
          : "Filter to see others.",
      ),
  ];
  const body = h("div", {}, largest(FIRST_GROUPS));
  return card("By cause", muted(counted(summary.group_count, "group")), body);
}

async function pages(pinned, count) {
  const body = h("div", {});
  const position = h("span", { class: "muted", "aria-live": "polite" });
  const [previous, next] = [button("Previous"), button("Next")];

  /** The trail has, for each page up to this one, how many rows come before it and the last. */
  async function turn(trail) {
    const { passed, last } = trail.at(-1);
    const { items, more } = await get("letters", {
      ...pinned,
      after_time: last?.died_at,
      after_id: last?.id,
    });
    const end = passed + items.length;
    fill(
      body,
      items.length
        ? letterTable(items)
        : empty("These have gone", "They were replayed or discarded."),
    );
    position.textContent = `${number(passed + 1)}–${number(end)} of ${number(count)}, oldest first`;
    lead(previous, passed > 0, trail.slice(0, -1));
    lead(next, more, [...trail, { passed: end, last: items.at(-1) }]);
  }

  function lead(control, isOpen, trail) {
    const onclick = () => turn(trail).catch((error) => fill(body, failure(error, onclick)));
    Object.assign(control, { disabled: !isOpen, onclick });
  }

  await turn([{ passed: 0 }]);
  return card("Dead letters", actions(position, previous, next), body);
}

const letterTable = (items) =>
  table(items, [
    ["Message", letterLink, "wide"],
    ["Handler", (one) => one.handler],
    ["Topic", (one) => one.topic],
    ["Reason", (one) => badge(one.reason)],
    ["Error", (one) => brief(one.error), "wide"],
    ["Attempts", (one) => one.attempts, "figure"],
    ["Died", (one) => time(one.died_at), "figure"],
  ]);
