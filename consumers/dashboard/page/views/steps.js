// External calls that only an operator can settle.

import { get } from "../api.js";
import { resolve } from "../changes.js";
import {
  badge,
  brief,
  button,
  card,
  code,
  empty,
  footnote,
  heading,
  letterLink,
  table,
  time,
} from "../parts.js";

const NEED_OPERATOR = ["unknown", "changed", "unstorable"];

/** The columns of a table of steps. `idOf` gives a step's dead letter. */
export const stepColumns = (idOf, done) => [
  ["Step", (step) => step.name],
  ["State", (step) => badge(step.state)],
  ["Began", (step) => time(step.began_at)],
  ["Key", (step) => code(step.key), "wide"],
  ["Result", (step) => (step.result ? brief(step.result) : "–"), "wide"],
  [
    "",
    (step) =>
      NEED_OPERATOR.includes(step.state) &&
      button("Resolve", () => resolve(idOf(step), step, done)),
    "figure",
  ],
];

export async function steps(query, reload) {
  const { items, more } = await get("steps");
  return [
    heading(
      "Steps to resolve",
      "External calls whose result is unknown, or whose input has changed.",
      button("Refresh", reload, { id: "refresh" }),
    ),
    card(
      null,
      null,
      items.length
        ? table(items, [
            ["Message", letterLink, "wide"],
            ["Handler", (step) => step.handler],
            ...stepColumns((step) => step.id, reload),
          ])
        : empty("No steps to resolve", "No dead letter has an external call in doubt."),
      more && footnote("These are the oldest. More show as you resolve them."),
    ),
  ];
}
