// The workers that the store lists.

import { number, span, sum } from "../format.js";
import { badge, card, code, detail, empty, heading, table } from "../parts.js";

const total = (worker, outcome) =>
  number(sum(Object.values(worker.score.outcomes).map((counts) => counts[outcome] ?? 0)));

export const workers = ({ status }) => [
  heading("Workers", "Counts are since each worker started."),
  card(
    null,
    null,
    status.workers.length
      ? table(status.workers, [
          ["Worker", (one) => [`${one.host}, pid ${one.pid}`, detail(code(one.id))], "wide"],
          [
            "Heartbeat",
            (one) => [
              badge(one.live ? "live" : "overdue"),
              detail(`${span(one.heartbeat_age)} ago`),
            ],
          ],
          ["Handlers", (one) => one.handlers.join(", ") || "only the outbox", "wide"],
          ["Up", (one) => span(one.score.seconds), "figure"],
          ["Done", (one) => total(one, "done"), "figure"],
          ["Duplicate", (one) => total(one, "duplicate"), "figure"],
          ["Deferred", (one) => total(one, "deferred"), "figure"],
          ["Retried", (one) => total(one, "waiting"), "figure"],
          ["Dead", (one) => total(one, "dead"), "figure"],
        ])
      : empty(
          "No workers",
          "Messages wait in the broker until you start one with ",
          code("semel run"),
          ".",
        ),
  ),
];
