// External calls that only an operator can settle.

import { get } from "../api.js";
import { resolve } from "../changes.js";
import {
  badge,
  brief,
  button,
  code,
  deadLetterLink,
  detail,
  empty,
  footnote,
  heading,
  panel,
  refresh,
  table,
  time,
} from "../parts.js";

const NEED_OPERATOR = ["unknown", "changed", "unstorable"];
const MISMATCHES = { input: "another input", result: "result does not fit" };

/** The columns of a table of steps. `ownerOf` gives a step's message, which has a version if dead. */
export const stepColumns = (ownerOf, reload, done) => [
  ["Step", (step) => step.name],
  ["State", (step) => [badge(step.state), step.mismatch && detail(MISMATCHES[step.mismatch])]],
  ["Began", (step) => time(step.began_at)],
  ["Key", (step) => code(step.key), "wide"],
  ["Result", (step) => (step.result ? brief(step.result, code) : "–"), "wide"],
  [
    "",
    (step) =>
      ownerOf(step).version &&
      NEED_OPERATOR.includes(step.state) &&
      button("Resolve", () => resolve(ownerOf(step), step, reload, done)),
    "figure",
  ],
];

export async function steps(query, reload) {
  const { items, more } = await get("steps");
  return [
    heading(
      "Steps to resolve",
      "External calls whose result is unknown or unusable, or whose input has changed.",
      refresh(reload),
    ),
    panel(
      items.length
        ? table(items, [
            ["Message", deadLetterLink, "wide"],
            ["Handler", (step) => step.handler],
            ...stepColumns((step) => step, reload),
          ])
        : empty("No steps to resolve", "No dead letter has an external call in doubt."),
      more && footnote("These are the oldest. More show as you resolve them."),
    ),
  ];
}
