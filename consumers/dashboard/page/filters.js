// The form above a list. Its values are kept in the address.

import { h } from "./dom.js";
import { dateAndTime } from "./format.js";
import { actions, empty, field, go, link, select } from "./parts.js";

export const AGES = [
  ["15m", "Last 15 minutes"],
  ["1h", "Last hour"],
  ["1d", "Last day"],
  ["7d", "Last week"],
];

/** Those of the query's values that have these names. */
export const filtersIn = (query, names) =>
  Object.fromEntries(Object.entries(query).filter(([name]) => names.includes(name)));

export const isFiltered = (filters) => Object.keys(filters).length > 0;

/**
 * Each field is a label and a name. For a menu it also has the choices, as `select` takes them, and
 * perhaps a label for choosing none.
 */
export function filterForm(view, filters, fields) {
  const apply = (event) => {
    event.preventDefault();
    const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    go(view, Object.fromEntries(given.filter(([, value]) => value)));
  };
  const menu = (name, choices, any = "Any") => {
    const value = filters[name];
    const isListed = !value || choices.some((one) => [one].flat()[0] === value);
    const all = [["", any], ...choices, ...(isListed ? [] : [value])];
    return select({ id: name, name, onchange: apply }, all, value);
  };
  const input = (name) => h("input", { id: name, name, value: filters[name], autocomplete: "off" });
  const control = (name, ...more) => (more.length ? menu(name, ...more) : input(name));
  const form = h(
    "form",
    { class: "filters", role: "search", "aria-label": "Filters", onsubmit: apply },
    fields.filter(Boolean).map(([label, ...rest]) => field(label, control(...rest))),
    actions(h("button", {}, "Filter"), isFiltered(filters) && link(view, {}, "Clear")),
  );
  return form;
}

/** For a dialog's facts: the filters that both lists have, at the times that the server pinned. */
export function described(filters, { since, until }, event) {
  const age = new Map(AGES).get(filters.since);
  return [
    ["Topic", filters.topic],
    ["Error contains", filters.error],
    [`${event} after`, since && `${dateAndTime(since)}${age ? ` (${age.toLowerCase()})` : ""}`],
    [`${event} before`, dateAndTime(until)],
  ];
}

export const noMatch = (view, { topic, error }, noun) =>
  empty(
    `No ${noun} matches`,
    topic && "A topic must match whole, without wildcards. ",
    error && "The text must be a part of the last error. Tracebacks are not searched. ",
    link(view, {}, "Clear the filters"),
  );
