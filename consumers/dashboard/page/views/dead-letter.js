// One dead letter: its message, its failures and its steps.

import { get } from "../api.js";
import { discard, edit, replay, targetOf } from "../changes.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import {
  badge,
  block,
  button,
  card,
  code,
  facts,
  failures,
  footnote,
  heading,
  link,
  muted,
  prose,
  refresh,
  table,
  time,
} from "../parts.js";
import { stepColumns } from "./steps.js";

/** `from` is the address of the list that led here, with its filters and its page. */
export async function deadLetter({ id, from = "letters" }, reload) {
  const found = await get("letter", { id });
  const { letter: dead, owns_record, size, headers, steps, text, locked } = found;
  const target = { ...targetOf(dead), needsId: !owns_record };
  const leave = () => (location.hash = `#/${from}`);
  const title = dead.message_id == null ? "with no id" : code(dead.message_id);
  return [
    heading(
      ["Dead letter ", title],
      h("a", { href: `#/${from}` }, "← Back"),
      refresh(reload),
      button("Discard", () => discard(target, reload, leave), { class: "bad" }),
      button("Replay", () => replay(target, reload, leave), { class: "primary" }),
    ),
    h(
      "div",
      { class: "pair" },
      card(
        "Cause",
        dead.message_id != null && link("message", { id: dead.message_id }, "In other handlers"),
        facts([
          ["Reason", badge(dead.reason)],
          ["Error", prose(dead.error)],
          ["Handler", dead.handler],
          ["Topic", dead.topic],
          ["Attempts", dead.attempts],
          ["Died", time(dead.died_at)],
          ["Dead letter id", code(dead.id)],
        ]),
      ),
      card(
        [
          "Payload ",
          muted(
            [dead.content_type, dead.content_encoding, counted(size, "byte")]
              .filter(Boolean)
              .join(", "),
          ),
        ],
        !locked && button("Edit", () => edit(dead, text, reload), { id: "edit" }),
        block(text, "Payload"),
        locked && footnote(`${locked}, so edit it with `, code("semel dlq edit"), "."),
      ),
    ),
    steps.length > 0 &&
      card(
        "Steps",
        null,
        table(
          steps,
          stepColumns(() => dead, reload, leave),
        ),
      ),
    headers.length > 0 &&
      card("Headers", null, facts(headers.map(([name, value]) => [name, code(value)]))),
    dead.history.length > 0 && card("History", null, failures(dead.history)),
  ];
}
