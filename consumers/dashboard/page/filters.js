// The form above a list. Its values are kept in the address.

import { h } from "./dom.js";
import { actions, field, go, link } from "./parts.js";

/**
 * Each field is a label and a name. For a menu it also has the choices, as values or as pairs of
 * value and label, and perhaps a label for choosing none.
 */
export function filterForm(view, filters, fields) {
  const apply = (event) => {
    event.preventDefault();
    const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    go(view, Object.fromEntries(given.filter(([, value]) => value)));
  };
  const select = (name, choices, any = "Any") => {
    const pairs = choices.map((one) => (Array.isArray(one) ? one : [one, one]));
    const labels = new Map([["", any], ...pairs]);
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
  const control = (name, ...menu) => (menu.length ? select(name, ...menu) : input(name));
  const form = h(
    "form",
    { class: "filters", role: "search", "aria-label": "Filters", onsubmit: apply },
    fields.filter(Boolean).map(([label, ...rest]) => field(label, control(...rest))),
    actions(
      h("button", {}, "Filter"),
      Object.values(filters).some(Boolean) && link(view, {}, "Clear"),
    ),
  );
  return form;
}
