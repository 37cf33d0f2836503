// Rewinding a handler, and erasing a person's data. Each shows a dry run before it asks.

import { post } from "../api.js";
import { ask, tell } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { counted } from "../format.js";
import {
  card,
  code,
  field,
  footnote,
  heading,
  messageId,
  prose,
  select,
  sentence,
  table,
} from "../parts.js";

const ROWS = 50;

export function data(query, reload, handlers) {
  const names = handlers.filter((one) => one.in_app).map((one) => one.name);
  const text = (name, more) => h("input", { name, required: true, autocomplete: "off", ...more });
  const unfinished = [
    ["list", "List them"],
    ["discard", "Discard them whole"],
  ];
  return [
    heading("Data", "Read a Redis stream again, or remove a person's data from the store."),
    task("Rewind a handler", "Preview rewind", rewind, [
      field("Handler", select({ name: "handler", required: true }, ["", ...names])),
      field("To", text("to", { placeholder: "beginning, 2h or 2025-01-31T09:00Z" })),
    ]),
    task("Erase personal data", "Preview erasure", erase, [
      field("Messages that may still run", select({ name: "unfinished" }, unfinished)),
      field("Text to look for", text("containing", { spellcheck: "false" })),
    ]),
  ];
}

/** A form. `preview` gets its values, and a function that shows an outcome below it. */
function task(title, verb, preview, fields) {
  const [outcome, submit] = [h("div", { role: "status" }), h("button", {}, verb)];
  const report = (...content) => fill(outcome, content);

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    report(footnote("Looking…"));
    try {
      await preview(Object.fromEntries(new FormData(event.target)), report);
    } catch (error) {
      report(footnote(h("span", { class: "fault" }, sentence(error.message))));
    }
    submit.disabled = false;
  }

  return card(title, null, h("form", { class: "filters task", onsubmit }, fields, submit), outcome);
}

async function rewind({ handler, to }, report) {
  const plan = await post("rewind", { handler, to, dry_run: true });
  report();
  ask({
    title: `Rewind ${handler} to ${plan.to}?`,
    verb: "Rewind",
    danger: true,
    body: [
      plan.consequences.map((text) => h("p", {}, prose(text))),
      plan.warnings.map((text) => h("p", { class: "warn" }, sentence(text))),
    ],
    async act() {
      const done = await post("rewind", { handler, to: plan.to });
      const count = done.messages + done.unrecorded;
      const news = `Rewound ${handler}, which runs again for ${counted(count, "message")}.`;
      tell(news, count || done.continued ? "good" : "warn");
      if (done.paused) tell(`${handler} stays paused until you resume it.`, "warn");
    },
  });
}

async function erase({ containing, unfinished }, report) {
  const chosen = { containing, discard: unfinished === "discard" };
  const plan = await post("erase", { ...chosen, dry_run: true });
  const callers = plan.discards.filter((one) => one.steps.length);
  const records = ({ erased }) => `the records of ${counted(erased, "finished message")}`;
  report(remains(plan));
  ask({
    title: "Erase this text for good?",
    verb: "Erase",
    danger: true,
    body: [
      h("p", {}, "This looks for ", code(containing), " anywhere, in upper or lower case."),
      h("p", {}, `It removes the text from ${records(plan)}.`),
      plan.discarded > 0 &&
        h("p", {}, `It discards ${counted(plan.discarded, "unfinished message")}, never to run.`),
      callers.length > 0 &&
        h(
          "p",
          {},
          `External calls were made or begun for ${counted(callers.length, "message")}, and stay `,
          `made. Steps: ${[...new Set(callers.flatMap((one) => one.steps))].join(", ")}.`,
        ),
      plan.left.length > 0 &&
        h("p", {}, `It leaves ${counted(plan.left.length, "unfinished message")} untouched.`),
    ],
    async act() {
      const done = await post("erase", chosen);
      const erased = `Removed the text from ${records(done)}`;
      const whole = done.discarded ? `, and discarded ${counted(done.discarded, "message")}` : "";
      const isGone = done.erased + done.discarded > 0 && !done.left.length;
      tell(`${erased}${whole}.`, isGone ? "good" : "warn");
      report(remains(done));
    },
  });
}

const remains = ({ left, in_streams, elsewhere }) => [
  left.length > 0 && [
    footnote(
      `The text remains in ${counted(left.length, "message")} that may still run or be sent.`,
    ),
    table(left.slice(0, ROWS), [
      ["Id", (one) => code(one.id), "wide"],
      ["Handler", (one) => one.handler],
      ["State", (one) => one.state],
      ["Message", (one) => one.message_id && messageId(one.message_id), "wide"],
    ]),
  ],
  in_streams.length > 0 && [
    footnote(
      `Redis streams hold it in ${counted(in_streams.length, "message")}; XDEL removes one.`,
    ),
    table(in_streams.slice(0, ROWS), [["Stream and entry", code, "wide"]]),
  ],
  Math.max(left.length, in_streams.length) > ROWS &&
    footnote("There are more; ", code("semel erase --dry-run --json"), " lists them."),
  elsewhere.map((text) => footnote(prose(text))),
];
