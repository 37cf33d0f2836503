// What an operator can do to dead letters and their steps. Each calls `done` once it is done.

import { post } from "./api.js";
import { ask, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { counted, number } from "./format.js";
import { code, detail, facts, field } from "./parts.js";

const choice = (attributes, label, about) =>
  h("label", { class: "choice" }, h("input", attributes), h("div", {}, label, detail(about)));

/** What a bulk change is limited to. */
const scope = ({ handler, topic, reason, error, whole_error }) =>
  facts([
    ["Handler", handler],
    ["Topic", topic],
    ["Reason", reason],
    ["Error", whole_error],
    ["Error contains", error],
  ]);

function report({ count, skipped }) {
  if (count) tell(`Replayed ${counted(count, "dead letter")}.`);
  const reasons = Object.entries(skipped);
  for (const [why, passed] of reasons) tell(`Skipped ${number(passed)}: ${why}`, "warn");
  if (!count && !reasons.length) tell("Nothing was left to replay.", "warn");
}

/** `mayBePartial` offers force. `needsId` is for a single dead letter that owns no record. */
export function replay(chosen, count, done, { mayBePartial = false, needsId = false } = {}) {
  ask({
    title: `Replay ${counted(count, "dead letter")}?`,
    verb: "Replay",
    body: [
      h("p", {}, "Each runs again for its own handler only, with fresh attempts."),
      scope(chosen),
      needsId && [
        field("Replay as id (--as-id)", h("input", { name: "as_id", autocomplete: "off" })),
        detail("Give an id that no other message has. Leave it empty if the cause is fixed."),
      ],
      mayBePartial &&
        choice(
          { type: "checkbox", name: "force" },
          "Force partial dead letters too (--force)",
          "Their writes that were applied will be applied again, so undo those first.",
        ),
    ],
    async act({ as_id, force }) {
      const tally = await post("replay", { ...chosen, as_id: as_id || null, force: !!force });
      const [why] = Object.keys(tally.skipped);
      if (why && count === 1) throw new Error(`It was not replayed: ${why}`);
      report(tally);
      done();
    },
  });
}

export function discard(chosen, count, done) {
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
      scope(chosen),
    ],
    async act() {
      tell(`Discarded ${counted((await post("discard", chosen)).count, "dead letter")}.`);
      done();
    },
  });
}

export function edit(id, text, done) {
  const editor = h("textarea", { name: "text", rows: 16, spellcheck: "false" }, text);
  ask({
    title: "Edit the payload",
    verb: "Save",
    body: [field("Payload", editor), detail("Saving does not replay it.")],
    async act() {
      await post("edit", { id, text: editor.value });
      tell("Saved the payload.");
      done();
    },
  });
}

export function resolve(id, step, done) {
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
  ask({
    title: `Resolve step ${step.name}`,
    verb: "Resolve and replay",
    body: [
      h("p", {}, "Ask the external service what became of the call with this key."),
      facts([
        ["Key", code(step.key)],
        ["Logged result", step.result && code(step.result)],
      ]),
      applied,
      result,
      step.state !== "unstorable" &&
        choice(verdict("not-applied"), "It had no effect", "The call is made again."),
      step.state === "changed" &&
        choice(verdict("keep"), "Keep the logged call", "It stands, though its input has changed."),
    ],
    async act(values) {
      const tally = await post("resolve", { id, step: step.name, ...values });
      tell(`Resolved step ${step.name}.`);
      if (tally.superseded) {
        const earlier = "The call with the earlier input took effect too.";
        tell(`${earlier} Its key was ${tally.superseded}.`, "warn");
      }
      report(tally);
      done();
    },
  });
}
