// The pieces that views are made of.

import { queryOf } from "./api.js";
import { h } from "./dom.js";
import { relative } from "./format.js";

const QUOTED = /(?<![^\s(])`([^`]+)`(?=[.,:;)]*(?!\S))/;
const TONES = new Map(
  Object.entries({
    good: ["done", "live", "active", "running"],
    warn: [
      "waiting",
      "begun",
      "paused",
      "stopped",
      "orphaned",
      "aborting",
      "rewinding",
      "late",
      "worker late",
      "unknown",
      "changed",
      "unstorable",
    ],
    bad: ["dead", "breaker open", "no worker", "overdue", "gone"],
  }).flatMap(([tone, words]) => words.map((word) => [word, tone])),
);

export const address = (view, query = {}) => `#/${view}?${queryOf(query)}`.replace(/\?$/, "");

export const go = (view, query) => (location.hash = address(view, query));

export const link = (view, query, ...label) => h("a", { href: address(view, query) }, label);

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

export const refresh = (reload) => button("Refresh", reload, { id: "refresh" });

export const badge = (word) => h("span", { class: `badge ${TONES.get(word) ?? ""}` }, word);

export const code = (text) => h("code", {}, text);

export const muted = (...text) => h("span", { class: "muted" }, text);

export const detail = (...text) => h("div", { class: "detail" }, text);

export const actions = (...buttons) => h("div", { class: "actions" }, buttons);

export const block = (text, label) => h("pre", { tabindex: 0, "aria-label": label }, code(text));

export const messageId = (id) => (id == null ? muted("no id") : code(id));

export const messageLink = ({ id, message_id }) => link("message", { id }, messageId(message_id));

/** The dead letter's view leads back to the present one. */
export const deadLetterLink = ({ id, message_id }, label = messageId(message_id)) =>
  link("letter", { id, from: location.hash.replace(/^#\/?/, "") }, label);

/** Text in which words between backticks are code. Other backticks, as in `a`.`b`, stay. */
export const prose = (text) =>
  text?.split(QUOTED).map((part, place) => (place % 2 ? code(part) : part));

export const sentence = (text) => prose(text.charAt(0).toUpperCase() + text.slice(1));

/** Two lines at most; the rest shows on hover. */
export const brief = (text, show = prose) => h("div", { class: "brief", title: text }, show(text));

export const time = (moment) =>
  moment && h("time", { datetime: moment, title: new Date(moment).toString() }, relative(moment));

export const heading = (title, about, ...buttons) =>
  h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), h("p", {}, about)),
    actions(buttons),
  );

export const card = (title, aside, ...body) =>
  h(
    "section",
    { class: "card" },
    title && h("div", { class: "top" }, h("h2", {}, title), aside),
    body,
  );

/** A card with no title. */
export const panel = (...body) => card(null, null, body);

export const footnote = (...text) => h("p", { class: "footnote" }, text);

export const empty = (title, ...hint) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, hint));

export const failure = (error, retry) =>
  h(
    "div",
    { class: "empty failure" },
    h("strong", {}, "This could not be loaded"),
    h("p", {}, sentence(error.message)),
    button("Try again", retry),
  );

export const field = (label, control) =>
  h("label", { class: "field" }, h("span", {}, label), control);

/** A menu, from values or from pairs of a value and a label. */
export const select = (attributes, choices, chosen) =>
  h(
    "select",
    attributes,
    choices
      .map((one) => [one].flat())
      .map(([value, label = value]) => h("option", { value, selected: value === chosen }, label)),
  );

/** Labelled values, from pairs. Those with no value are left out. */
export const facts = (pairs) =>
  h(
    "dl",
    {},
    pairs
      .filter(([, value]) => value != null)
      .map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

/** A column is its title, its cell for a row, and perhaps a class: "figure", "wide" or "whole". */
export function table(rows, columns) {
  const head = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) =>
    columns.map(([title, cell, kind]) => h("td", { class: kind, "data-label": title }, cell(row)));
  return h(
    "div",
    { class: "scroller" },
    h(
      "table",
      {},
      h("thead", {}, h("tr", {}, head)),
      h(
        "tbody",
        {},
        rows.map((row) => h("tr", {}, cells(row))),
      ),
    ),
  );
}

/** A message's failures, the latest first and unfolded. */
export const failures = (history) =>
  history
    .toReversed()
    .map((one, place) =>
      h(
        "details",
        { open: place === 0 },
        h(
          "summary",
          {},
          h("strong", {}, one.attempt ? `Attempt ${one.attempt}` : "On arrival"),
          muted(time(one.at)),
          h("span", {}, prose(one.error)),
        ),
        one.traceback ? block(one.traceback, "Traceback") : footnote("There is no traceback."),
      ),
    );
