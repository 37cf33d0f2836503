// What surrounds every view: the tabs' counts, the banners, and the form that asks for the token.

import { keepToken } from "./api.js";
import { byId, fill, h, patch } from "./dom.js";
import { clock, counted, number, span, sum } from "./format.js";
import { code, field, sentence } from "./parts.js";

/** `outage` is why the overview is out of date, as a title and a text, if it is. */
export function drawFrame(overview, outage) {
  const { app, status } = overview ?? {};
  if (app) {
    document.title = `${app} · semel`;
    byId("app").textContent = app;
  }
  for (const [name, count] of Object.entries(status ? counts(status) : {})) {
    byId(`${name}-count`).textContent = count ? number(count) : "";
  }
  byId("outbox-count").classList.toggle("bad", status?.outbox.refused > 0);
  document.body.classList.toggle("stale", !!outage);
  const since = status && ` The figures are from ${clock(status.time)}.`;
  const banners = outage ? [banner(outage, since)] : warnings(status).map((one) => banner(one));
  patch(byId("banners"), banners);
}

const banner = ([title, text], more) =>
  h("p", {}, h("strong", {}, title), " ", sentence(text), more);

const counts = ({ handlers, outbox, workers }) => ({
  letters: sum(handlers.map((one) => one.dead)),
  outbox: outbox.refused || outbox.size - outbox.timers,
  workers: workers.filter((one) => one.state === "live").length,
});

function warnings(status) {
  if (!status) return [];
  const [stall] = status.workers.flatMap((one) => Object.entries(one.score.stalls));
  const rewound = status.handlers.find((one) => one.rewinding);
  const orphaned = status.handlers.find((one) => one.orphaned);
  const silent = status.workers.filter((one) => one.state !== "live");
  const blocked = status.workers.find((one) => one.live && one.score.blocked);
  return [
    silent.length > 0 && [
      `${counted(silent.length, "worker")} may have died.`,
      `No heartbeat from ${silent.map((one) => `pid ${one.pid} on ${one.host}`).join(", ")}.`,
    ],
    blocked && [
      `The event loop of pid ${blocked.pid} on ${blocked.host} is blocked.`,
      `It has been at ${blocked.score.blocked.place} for ${span(blocked.score.blocked.seconds)}. ` +
        "Restart that worker.",
    ],
    status.broker_error && ["Backlogs are unknown.", status.broker_error],
    stall && [`A worker is waiting for the ${stall[0]}.`, stall[1].error],
    orphaned && ["The store may have lost commits.", `Run \`semel orphans ${orphaned.name}\`.`],
    rewound && [
      `${rewound.name} is in the middle of a rewind.`,
      `If that was interrupted, rewind it to ${rewound.rewinding} again.`,
    ],
  ].filter(Boolean);
}

/** Resolves once a token has been typed. */
export function signIn(place, wasRefused) {
  return new Promise((resolve) => {
    const input = h("input", {
      type: "password",
      autocomplete: "current-password",
      pattern: "\\s*[!-~]+\\s*",
      required: true,
    });
    const onsubmit = (event) => {
      event.preventDefault();
      keepToken(input.value.trim());
      resolve();
    };
    fill(
      place,
      h(
        "form",
        { class: "card sign-in", onsubmit },
        h("h1", {}, "Sign in"),
        h("p", {}, "Give the token that ", code("semel ui"), " was started with."),
        field("Token", input),
        wasRefused && h("p", { class: "fault", role: "alert" }, "That token is wrong."),
        h("button", { class: "primary" }, "Sign in"),
      ),
    );
    input.focus();
  });
}
