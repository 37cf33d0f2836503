// The workers that the store lists, and those that have died.

import { number, span, sum } from "../format.js";
import { badge, card, code, detail, empty, heading, muted, panel, table, time } from "../parts.js";

export const workers = ({ status }) => [
  heading("Workers", "Counts are since each worker started."),
  panel(
    status.workers.length
      ? present(status.workers)
      : empty(
          "No workers",
          "Messages wait in the broker until you start one with ",
          code("semel run"),
          ".",
        ),
  ),
  status.gone_workers.length > 0 &&
    card(
      "Died in the last hour",
      muted("Other workers take over their claims"),
      gone(status.gone_workers),
    ),
];

const identity = (one) => [`${one.host}, pid ${one.pid}`, detail(code(one.id))];

const handlers = (one) => one.handlers.join(", ") || "only the outbox";

const total = (outcome) => (worker) =>
  number(sum(Object.values(worker.score.outcomes).map((counts) => counts[outcome] ?? 0)));

const present = (rows) =>
  table(rows, [
    ["Worker", identity, "wide"],
    ["Heartbeat", (one) => [badge(one.state), detail(`${span(one.heartbeat_age)} ago`)]],
    ["Handlers", handlers, "whole"],
    ["Up", (one) => span(one.score.seconds), "figure"],
    ["Claims", (one) => number(sum(Object.values(one.held))), "figure"],
    ["Done", total("done"), "figure"],
    ["Duplicate", total("duplicate"), "figure"],
    ["Deferred", total("deferred"), "figure"],
    ["Retried", total("waiting"), "figure"],
    ["Dead", total("dead"), "figure"],
  ]);

const claims = (one) =>
  Object.entries(one.held)
    .map(([handler, count]) => `${number(count)} of ${handler}`)
    .join(", ") || "none";

const gone = (rows) =>
  table(rows, [
    ["Worker", identity, "wide"],
    ["Heartbeat", (one) => [badge("gone"), detail(time(one.seen_at))]],
    ["Handlers", handlers, "whole"],
    ["Claims", claims, "wide"],
  ]);
