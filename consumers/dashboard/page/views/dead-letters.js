// Dead letters: filtered, in groups, and a page at a time.

import { get } from "../api.js";
import { discard, replay } from "../changes.js";
import { fill, h } from "../dom.js";
import { AGES, described, filterForm, filtersIn, isFiltered, noMatch } from "../filters.js";
import { counted, number } from "../format.js";
import {
  actions,
  badge,
  brief,
  button,
  card,
  deadLetterLink,
  detail,
  empty,
  footnote,
  go,
  heading,
  link,
  muted,
  panel,
  prose,
  refresh,
  table,
  time,
} from "../parts.js";

const FILTERS = ["handler", "topic", "reason", "error", "group", "since"];
const FIRST_GROUPS = 6;

export async function deadLetters(query, reload, handlers) {
  const filters = filtersIn(query, FILTERS);
  const summary = await get("groups", filters);
  const everything = matches(summary, filters);
  const { chosen, count } = everything;
  const all = `${isFiltered(filters) ? "these" : "all"} ${number(count)}`;
  return [
    heading(
      "Dead letters",
      "Messages that no retry could help. Each stays until it is replayed or discarded.",
      refresh(reload),
      count > 0 && [
        button(`Discard ${all}`, () => discard(everything, reload), { class: "bad" }),
        button(`Replay ${all}`, () => replay(everything, reload), { class: "primary" }),
      ],
    ),
    (count > 0 || isFiltered(filters)) && form(filters, handlers, summary),
    count
      ? [groups(summary, filters, reload), await page(query, filters, chosen, summary)]
      : panel(
          isFiltered(filters)
            ? noMatch("letters", filters, "dead letter")
            : empty("No dead letters", "A message that fails for good is kept here."),
        ),
  ];
}

/** The target of a bulk change: all that the filters match, or only one of their groups. */
function matches(summary, filters, only = filters.group && summary.groups[0]) {
  const { since, until } = summary;
  return {
    // Only what was dead when this was loaded, however late a button is pressed.
    chosen: { ...filters, since, until, group: only?.id ?? filters.group },
    count: only?.count ?? summary.letter_count,
    reasons: only ? [only.reason] : summary.present_reasons,
    about: [
      ["Handler", only?.handler ?? summary.handlers.join(", ")],
      ["Reason", only?.reason ?? filters.reason],
      ["Raised", only?.location && `${only.exception} at ${only.location}`],
      ["Errors such as", prose(only?.error)],
      ...described(filters, summary, "Died"),
    ],
  };
}

const form = (filters, handlers, { reasons, groups: [first] }) =>
  filterForm("letters", filters, [
    ["Handler", "handler", handlers.map((one) => one.name)],
    ["Reason", "reason", reasons],
    ["Died", "since", AGES, "Any time"],
    filters.group && ["Group", "group", [[filters.group, first?.location ?? filters.group]]],
    ["Topic", "topic"],
    ["Error contains", "error"],
  ]);

function groups(summary, filters, reload) {
  const cause = ({ id, error, exception, location }) => [
    link("letters", { ...filters, group: id }, brief(error)),
    location && detail(`${exception} at ${location}`),
  ];
  const buttons = (group) =>
    actions(
      button("Discard", () => discard(matches(summary, filters, group), reload)),
      button("Replay", () => replay(matches(summary, filters, group), reload)),
    );
  const largest = (shown) => [
    table(summary.groups.slice(0, shown), [
      ["Count", (one) => h("strong", {}, number(one.count)), "figure"],
      ["Handler", (one) => one.handler],
      ["Reason", (one) => badge(one.reason)],
      ["Errors such as", cause, "wide"],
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

/**
 * The page is in the address, so that Back, a reload and a link all keep it. Next also names the
 * last row, and so misses none if earlier ones have gone meanwhile.
 */
async function page(query, filters, pinned, { letter_count: count, page_size: size }) {
  const { after_time, after_id } = query;
  const place = Math.max(1, Math.min(parseInt(query.page) || 1, Math.ceil(count / size)));
  const skip = (place - 1) * size;
  const next = after_time && (await get("letters", { ...pinned, after_time, after_id }));
  const { items, more } = next?.items?.length ? next : await get("letters", { ...pinned, skip });
  const last = items.at(-1);
  const turn = (label, isOpen, where) =>
    button(label, () => go("letters", { ...filters, ...where }), {
      id: label.toLowerCase(),
      disabled: !isOpen,
    });
  const range = `${number(skip + 1)}–${number(Math.min(skip + items.length, count))}`;
  return card(
    "Dead letters",
    actions(
      muted(`${range} of ${number(count)}, oldest first`),
      turn("Previous", place > 1 || next, { page: Math.max(1, place - 1) }),
      turn("Next", more, { page: place + 1, after_time: last?.died_at, after_id: last?.id }),
    ),
    last ? listing(items) : empty("These have gone", "They were replayed or discarded."),
  );
}

const listing = (items) =>
  table(items, [
    ["Message", deadLetterLink, "wide"],
    ["Handler", (one) => one.handler],
    ["Topic", (one) => one.topic],
    ["Reason", (one) => badge(one.reason)],
    ["Error", (one) => brief(one.error), "wide"],
    ["Attempts", (one) => one.attempts, "figure"],
    ["Died", (one) => time(one.died_at), "figure"],
  ]);
