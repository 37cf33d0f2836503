// What an operator can do to unfinished messages. Each calls `done` once it is done.

import { post } from "./api.js";
import { ask, directly, tell } from "./dialogs.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { actions, button, code, facts, messageId } from "./parts.js";

const NOTHING_TO_RETRY =
  "Nothing is due later. A message that is due already needs a worker and an active handler.";
const OUTCOMES = {
  aborted: ["Aborted it. It is now a dead letter.", "good"],
  aborting: ["It cannot commit, and is a dead letter once its worker gives it up.", "warn"],
  behind: ["It will not run, and is a dead letter once it is first in its ordering key.", "warn"],
  done: ["It was not aborted: it has been committed.", "bad"],
  dead: ["It was not aborted: it had become a dead letter.", "warn"],
  unread: ["It was not aborted: it has yet to be read. Try again.", "bad"],
};

/** The buttons for one record. A message in the outbox has none. */
export function steer(message, done) {
  const { id, handler, state, claim, due_at } = message;
  const isUnfinished = ["running", "waiting"].includes(state) && claim !== "aborting";
  if (!isUnfinished || handler === "(outbox)") return null;
  const named = (verb) => ({ "aria-label": `${verb} ${message.message_id ?? id} in ${handler}` });
  const retryIt = directly(() => retry({ ids: [id] }, done));
  return actions(
    due_at && button("Retry now", retryIt, named("Retry")),
    button("Abort", () => abort(message, done), { class: "bad", ...named("Abort") }),
  );
}

async function retry(chosen, done) {
  const { count, skipped } = await post("retry", chosen);
  const [why] = Object.keys(skipped);
  if (count) tell(`Made ${counted(count, "message")} due now.`);
  else tell(why ? `It was not retried: ${why}` : NOTHING_TO_RETRY, "warn");
  done();
}

/** `about` names the filters, as pairs. */
export async function retryAll(chosen, about, done) {
  const { count } = await post("retry", { ...chosen, dry_run: true });
  if (!count) return tell(NOTHING_TO_RETRY, "warn");
  ask({
    title: `Retry ${counted(count, "waiting message")} now?`,
    verb: "Retry",
    body: [h("p", {}, "Each spends its next attempt, so fix the cause first."), facts(about)],
    act: () => retry(chosen, done),
  });
}

function abort({ id, message_id, handler, state, order_key }, done) {
  ask({
    title: `Abort this ${state} message?`,
    verb: "Abort",
    danger: true,
    body: [
      h("p", {}, "It commits nothing, and becomes a dead letter that you can replay."),
      facts([
        ["Message", messageId(message_id)],
        ["Handler", handler],
        ["Ordering key", order_key && code(order_key)],
      ]),
    ],
    async act() {
      const { outcome, steps_in_doubt, blocks_key } = await post("abort", { id });
      tell(...OUTCOMES[outcome]);
      for (const step of steps_in_doubt) tell(`Step ${step} is in doubt.`, "warn");
      if (blocks_key) tell(`It blocks key ${blocks_key} until replayed or discarded.`, "warn");
      done();
    },
  });
}
