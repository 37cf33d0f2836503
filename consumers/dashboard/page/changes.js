// What an operator can do to dead letters and their steps.
//
// Each change takes what it acts on as a target: the request's `chosen` fields, their `count` and
// `reasons`, and the facts `about` them that its dialog lists. It calls `done` once it is done, and
// `reload` if the view turns out to be out of date.

import { post } from "./api.js";
import { ask, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { code, detail, facts, field, messageId } from "./parts.js";

const STALE = 412;
const NEED_FORCE = {
  partial: "Writes that were applied will be applied again, so undo those first.",
  expired: "An expired task will run later than its producer allowed.",
};

const choice = (attributes, label, about) =>
  h("label", { class: "choice" }, h("input", attributes), h("div", {}, label, detail(about)));

/** One dead letter, at the version that was seen. */
export const targetOf = ({ id, version, message_id, handler, topic, reason }) => ({
  chosen: { ids: [id], version },
  count: 1,
  reasons: [reason],
  about: [
    ["Message", messageId(message_id)],
    ["Handler", handler],
    ["Topic", topic],
    ["Reason", reason],
  ],
});

/** A refusal leaves the dialog open with what was typed, over a view that is current again. */
const send = (name, body, reload) =>
  post(name, body).catch((error) => {
    if (error.status !== STALE) throw error;
    reload();
    throw new Error(
      "This dead letter has changed since you opened it, so your change was not made. " +
        "Cancel to see it as it is now.",
    );
  });

function report({ count, skipped }) {
  if (count) tell(`Replayed ${counted(count, "dead letter")}.`);
  const reasons = Object.entries(skipped);
  for (const [why, passed] of reasons) tell(`Skipped ${number(passed)}: ${why}`, "warn");
  if (!count && !reasons.length) tell("Nothing was left to replay.", "warn");
}

/** `needsId` is for a single unkeyed dead letter. */
export function replay({ chosen, count, about, reasons, needsId }, reload, done = reload) {
  const forced = reasons.filter((reason) => reason in NEED_FORCE);
  ask({
    title: `Replay ${counted(count, "dead letter")}?`,
    verb: "Replay",
    body: [
      h("p", {}, "Each runs again for its own handler only, with fresh attempts."),
      facts(about),
      needsId && [
        field("Replay as id (--as-id)", h("input", { name: "as_id", autocomplete: "off" })),
        detail("Give an id that no other message has. Leave it empty if the cause is fixed."),
      ],
      forced.length > 0 &&
        choice(
          { type: "checkbox", name: "force" },
          `Force ${forced.join(" and ")} dead letters too (--force)`,
          forced.map((reason) => NEED_FORCE[reason]).join(" "),
        ),
    ],
    async act({ as_id, force }) {
      const request = { ...chosen, as_id: as_id?.trim() || null, force: !!force };
      const tally = await send("replay", request, reload);
      const [why] = Object.keys(tally.skipped);
      if (why && count === 1) throw new Error(`It was not replayed: ${why}`);
      report(tally);
      done();
    },
  });
}

export function discard({ chosen, count, about }, reload, done = reload) {
  ask({
    title: `Discard ${counted(count, "dead letter")} for good?`,
    verb: "Discard",
    danger: true,
    body: [
      h(
        "p",
        {},
        "A discarded message is deleted and never runs. To keep a copy, first run ",
        code("semel dlq export"),
        ".",
      ),
      facts(about),
    ],
    async act() {
      const { count: discarded } = await send("discard", chosen, reload);
      const gone = "had been replayed or discarded meanwhile.";
      if (discarded >= count) tell(`Discarded ${counted(discarded, "dead letter")}.`);
      else if (discarded) tell(`Discarded ${number(discarded)}. The others ${gone}`, "warn");
      else tell(`Nothing was discarded. All ${gone}`, "warn");
      done();
    },
  });
}

export function edit(deadLetter, text, reload) {
  const { id, version } = deadLetter;
  const editor = h("textarea", { name: "text", rows: 16, spellcheck: "false" }, text);
  ask({
    title: "Edit the payload",
    verb: "Save",
    body: [
      facts(targetOf(deadLetter).about.slice(0, 2)),
      field("Payload", editor),
      detail("Saving does not replay it."),
    ],
    async act() {
      await send("edit", { id, version, text: editor.value }, reload);
      tell("Saved the payload.");
      reload();
    },
  });
}

export function resolve(deadLetter, step, reload, done = reload) {
  const { id, version } = deadLetter;
  const verdict = (value) => ({ type: "radio", name: "verdict", value, required: true });
  const applied = choice(verdict("applied"), "It took effect", "The handler gets this result.");
  const result = h("textarea", {
    name: "result",
    rows: 3,
    spellcheck: "false",
    placeholder: 'Its result as JSON, such as {"id": "ch_1"}',
    "aria-label": "Result",
    oninput: () => (applied.control.checked = true),
  });
  const { question, notApplied, keep } = CASES[step.mismatch ?? step.state];
  ask({
    title: `Resolve step ${step.name}`,
    verb: "Resolve and replay",
    body: [
      h("p", {}, question),
      facts([
        ...targetOf(deadLetter).about.slice(0, 2),
        ["Key", code(step.key)],
        ["Logged result", step.result && code(step.result)],
      ]),
      applied,
      result,
      notApplied && choice(verdict("not-applied"), "It had no effect", notApplied),
      keep && choice(verdict("keep"), "Keep the logged call", keep),
    ],
    async act(values) {
      const tally = await send("resolve", { id, version, step: step.name, ...values }, reload);
      tell(`Resolved step ${step.name}.`);
      if (!tally.is_checked) {
        tell("The result could not be checked against returns= here. The worker will.", "warn");
      }
      if (tally.superseded) {
        const earlier = "The call with the earlier input took effect too.";
        tell(`${earlier} Its key was ${tally.superseded}.`, "warn");
      }
      report(tally);
      done();
    },
  });
}

/** By what is wrong with a step: what to find out, and the other verdicts that it allows. */
const CASES = {
  unknown: {
    question: "Ask the external service what became of the call with this key.",
    notApplied: "The call is made again.",
  },
  unstorable: { question: "The call took effect, but its result could not be kept." },
  input: {
    question: "The call with this key was logged with another input than the handler gives now.",
    notApplied: "The call is made with the new input. The logged one is not undone.",
    keep: "It stands, though its input has changed.",
  },
  result: { question: "The call took effect, but its logged result does not fit returns=." },
};
