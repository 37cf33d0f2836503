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
  table,
  time,
} from "../parts.js";
import { stepColumns } from "./steps.js";

/** `from` is the address of the list that led here, with its filters and its page. */
export async function letter({ id, from = "letters" }, reload) {
  const { letter, owns_record, size, headers, steps, text, locked } = await get("letter", { id });
  const target = { ...targetOf(letter), needsId: !owns_record };
  const leave = () => (location.hash = `#/${from}`);
  const title = letter.message_id == null ? "with no id" : code(letter.message_id);
  return [
    heading(
      ["Dead letter ", title],
      h("a", { href: `#/${from}` }, "← Back"),
      button("Discard", () => discard(target, reload, leave), { class: "bad" }),
      button("Replay", () => replay(target, reload, leave), { class: "primary" }),
    ),
    h(
      "div",
      { class: "pair" },
      card(
        "Cause",
        letter.message_id != null &&
          link("message", { id: letter.message_id }, "In other handlers"),
        facts([
          ["Reason", badge(letter.reason)],
          ["Error", prose(letter.error)],
          ["Handler", letter.handler],
          ["Topic", letter.topic],
          ["Attempts", letter.attempts],
          ["Died", time(letter.died_at)],
          ["Dead letter id", code(letter.id)],
        ]),
      ),
      card(
        [
          "Payload ",
          muted(
            [letter.content_type, letter.content_encoding, counted(size, "byte")]
              .filter(Boolean)
              .join(", "),
          ),
        ],
        !locked && button("Edit", () => edit(letter, text, reload), { id: "edit" }),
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
          stepColumns(() => letter, reload, leave),
        ),
      ),
    headers.length > 0 &&
      card("Headers", null, facts(headers.map(([name, value]) => [name, code(value)]))),
    letter.history.length > 0 && card("History", null, failures(letter.history)),
  ];
}
