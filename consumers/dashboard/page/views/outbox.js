// Messages that were committed and have yet to reach the broker.

import { get } from "../api.js";
import { number } from "../format.js";
import { brief, button, card, code, empty, footnote, go, heading, table, time } from "../parts.js";

const kind = (one) => (one.order_key ? ["key ", code(one.order_key)] : one.timer_at && "timer");

export async function outbox({ refused }, reload) {
  const { items, more } = await get("outbox", { refused });
  const toggle = () => go("outbox", { refused: refused ? null : true });
  return [
    heading(
      "Outbox",
      "Committed messages that have yet to reach the broker, oldest first.",
      button("Only refused", toggle, { id: "refused", "aria-pressed": String(!!refused) }),
      button("Refresh", reload, { id: "refresh" }),
    ),
    card(
      null,
      null,
      items.length
        ? [
            table(items, [
              ["Number", (one) => one.id],
              ["Message", (one) => code(one.message_id), "wide"],
              ["Topic", (one) => one.topic],
              ["Added", (one) => time(one.created_at)],
              ["Due", (one) => time(one.due_at) ?? "behind"],
              ["Kind", kind],
              ["Refusals", (one) => number(one.refusals), "figure"],
              ["Error", (one) => brief(one.error), "wide"],
            ]),
            footnote(
              more && ["There are more; ", code("semel outbox list --all"), " shows them. "],
              "To drop one unsent, run ",
              code("semel outbox discard NUMBER"),
              ".",
            ),
          ]
        : refused
          ? empty("Nothing was refused", "The broker has refused no message that is in the outbox.")
          : empty("The outbox is empty", "Every committed message has reached the broker."),
    ),
  ];
}
