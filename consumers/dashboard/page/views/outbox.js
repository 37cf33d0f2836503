// Messages that were committed and have yet to reach the broker.

import { get } from "../api.js";
import { number, relative } from "../format.js";
import {
  card,
  code,
  detail,
  empty,
  footnote,
  heading,
  panel,
  prose,
  table,
  time,
} from "../parts.js";

const NOTHING = { items: [], more: false };

export async function outbox({ status }) {
  // Asked for apart, since any number of older timers may stand before a refused message.
  const [all, refused] = await Promise.all([
    get("outbox"),
    status.outbox.refused ? get("outbox", { refused: true }) : NOTHING,
  ]);
  const shown = new Set(refused.items.map((one) => one.id));
  const others = all.items.filter((one) => !shown.has(one.id));
  return [
    heading("Outbox", [
      "Committed messages that have yet to reach the broker, oldest first. ",
      summary(status.outbox),
    ]),
    shown.size > 0 &&
      listing("Refused by the broker", refused, [
        ["Next try", (one) => time(one.due_at)],
        ["Refusals", (one) => number(one.refusals), "figure"],
        ["Error", (one) => prose(one.error), "whole"],
      ]),
    others.length > 0 &&
      listing("Waiting to be sent", { ...all, items: others }, [
        ["Due", (one) => time(one.due_at) ?? "after the earlier ones of its key"],
      ]),
    shown.size + others.length
      ? detail("To drop a message unsent, run ", code("semel outbox discard NUMBER"), ".")
      : panel(empty("The outbox is empty", "Every committed message has reached the broker.")),
  ];
}

function summary({ size, timers, more_timers, oldest }) {
  const due = oldest && `Due: ${number(size - timers)}, the oldest from ${relative(oldest)}. `;
  return [due, timers > 0 && `Timers: ${more_timers ? "more than " : ""}${number(timers)}.`];
}

const kind = (one) => (one.order_key ? ["key ", code(one.order_key)] : one.timer_at && "timer");

const listing = (title, { items, more }, columns) =>
  card(
    title,
    null,
    table(items, [
      ["Number", (one) => one.id],
      ["Message", (one) => [code(one.message_id), detail(kind(one))], "wide"],
      ["Topic", (one) => one.topic, "wide"],
      ["Added", (one) => time(one.created_at)],
      ...columns,
    ]),
    more && footnote("There are more; ", code("semel outbox list --all"), " shows them."),
  );
