// Asking before a change, and saying how it went.

import { byId, fill, h } from "./dom.js";
import { actions, button, sentence } from "./parts.js";

/**
 * `act` gets the form's values. If it throws, the dialog stays open with what was typed.
 *
 * While it works, or once something is typed, neither Esc nor a change of view closes the dialog.
 */
export function ask({ title, body, verb, danger = false, act }) {
  let isKept = false;
  const fault = h("p", { class: "fault", role: "alert" });
  const cancel = button("Cancel", leave, { autofocus: danger });
  const submit = h("button", { class: danger ? "danger" : "primary" }, verb);
  const controls = h("fieldset", {}, body, fault, actions(cancel, submit));
  const oninput = () => (isKept = true);
  const form = h("form", { oninput, onsubmit }, h("h2", {}, title), controls);
  // A browser lets a page refuse only the first Esc, so a kept dialog is opened again.
  const onclose = () => (isKept ? dialog.showModal() : dialog.remove());
  const dialog = h("dialog", { "aria-label": title, oncancel, onclose }, form);

  function leave() {
    isKept = false;
    dialog.close();
  }

  function oncancel(event) {
    if (!isKept) return;
    event.preventDefault();
    if (!controls.disabled && !fault.textContent) fill(fault, "Choose Cancel to drop your input.");
  }

  function setBusy(isBusy) {
    controls.disabled = isBusy;
    submit.textContent = isBusy ? "Working…" : verb;
  }

  async function onsubmit(event) {
    event.preventDefault();
    const [values, wasKept] = [Object.fromEntries(new FormData(form)), isKept];
    isKept = true;
    fill(fault);
    setBusy(true);
    try {
      await act(values);
      leave();
    } catch (error) {
      isKept = wasKept;
      fill(fault, sentence(error.message));
      setBusy(false);
      submit.focus();
    }
  }

  document.body.append(dialog);
  dialog.showModal();
}

/** Good news goes away by itself. Anything else stays until it is dismissed. */
export function tell(text, tone = "good") {
  const dismiss = button("×", () => toast.remove(), { "aria-label": "Dismiss" });
  const words = h("span", {}, sentence(text));
  const toast = h("div", { class: `toast ${tone}` }, words, dismiss);
  byId("toasts").append(toast);
  if (tone === "good") setTimeout(() => toast.remove(), 5000);
}

/** A click's handler for a change that needs no question. */
export const directly = (act) => () => act().catch((error) => tell(error.message, "bad"));
