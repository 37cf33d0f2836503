// Follows the app, and shows the view that the address names.
//
// A live view is a function of the overview, and is redrawn with it. Any other view asks the
// server once, so that nothing moves under an operator who is choosing what to replay or discard.

import { get, keepToken } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { number, sentence, span, sum } from "./format.js";
import { card, code, empty, failure, field, go } from "./parts.js";
import { handlers } from "./views/handlers.js";
import { letter } from "./views/letter.js";
import { letters } from "./views/letters.js";
import { message } from "./views/message.js";
import { outbox } from "./views/outbox.js";
import { steps } from "./views/steps.js";
import { workers } from "./views/workers.js";

const LIVE = new Map(Object.entries({ handlers, workers }));
const LOADED = new Map(Object.entries({ letters, letter, steps, outbox, message }));
const POLL_MS = 1000;
const KEPT_SECONDS = 300;
const STALE_SECONDS = 8;

const main = document.querySelector("main");
const element = (id) => document.getElementById(id);

let overview = null;
let points = [];
let loading = null;
let awaitsRecovery = false;

function route() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const isKnown = LIVE.has(name) || LOADED.has(name);
  return {
    name: isKnown ? name : "handlers",
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

async function show() {
  const { name, query } = route();
  const turn = (loading = Symbol());
  awaitsRecovery = false;
  main.ariaBusy = !LIVE.has(name);
  if (LIVE.has(name)) return drawLive();
  const content = await LOADED.get(name)(query, show, overview.status).catch((error) => {
    awaitsRecovery = turn === loading && (!error.status || error.status === 503);
    return card(null, null, failure(error, show));
  });
  if (turn !== loading) return;
  const focused = main.contains(document.activeElement) && document.activeElement;
  fill(main, content);
  main.ariaBusy = false;
  if (focused) (element(focused.id) ?? main).focus({ preventScroll: true });
}

function drawLive() {
  const { name, query } = route();
  if (!LIVE.has(name)) return;
  const waiting = card(
    null,
    null,
    empty("Waiting for the store", "This fills in once it answers."),
  );
  patch(main, overview.status ? LIVE.get(name)({ ...overview, points }, query) : waiting);
}

function navigate() {
  if (!overview) return;
  const { name } = route();
  const tab = `#/${name === "letter" ? "letters" : name}`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === tab ? "page" : null;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (main.dataset.view !== name) {
    fill(main, card(null, null, empty("Loading…")));
    if (main.dataset.view) main.focus({ preventScroll: true });
    main.dataset.view = name;
    scrollTo(0, 0);
  }
  show();
}

function drawFrame() {
  const { app, status, store_error, age } = overview;
  document.title = `${app} · semel`;
  element("app").textContent = app;
  const counts = status && {
    letters: sum(status.handlers.map((one) => one.dead)),
    outbox: status.outbox.size - status.outbox.timers,
    workers: status.workers.filter((one) => one.live).length,
  };
  for (const [name, count] of Object.entries(counts ?? {})) {
    element(`${name}-count`).textContent = count ? number(count) : "";
  }
  const [stall] = status?.workers.flatMap((one) => Object.entries(one.score.stalls)) ?? [];
  const orphaned = status?.handlers.find((one) => one.orphaned);
  if (store_error) banner("The store is down, so figures are out of date.", store_error);
  else if (status.broker_error) banner("Backlogs are unknown.", status.broker_error);
  else if (stall) banner(`A worker is waiting for the ${stall[0]}.`, stall[1].error);
  else if (orphaned)
    banner("The store may have lost commits.", `Run semel orphans ${orphaned.name}.`);
  else if (age > STALE_SECONDS)
    banner("The store or the broker is slow.", `No word for ${span(age)}.`);
  else banner(null);
}

function banner(title, text) {
  patch(element("banners"), title && h("p", {}, h("strong", {}, title), " ", sentence(text)));
}

/** Resolves once a token has been typed. */
function signIn(wasRefused) {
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
      main,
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

async function poll() {
  const isFirst = !overview;
  overview = await get("overview", { after: points.at(-1)?.time });
  points = [...points, ...overview.points];
  points = points.filter((point) => point.time >= points.at(-1).time - KEPT_SECONDS);
  drawFrame();
  if (isFirst) navigate();
  else if (awaitsRecovery && !overview.store_error) show();
  else drawLive();
}

async function follow() {
  let refusals = 0;
  for (;;) {
    try {
      await poll();
      refusals = 0;
    } catch (error) {
      if (error.status === 401) {
        overview = loading = null;
        banner(null);
        await signIn(refusals++ > 0);
        continue;
      }
      banner("Disconnected.", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

element("search").onsubmit = (event) => {
  event.preventDefault();
  const before = location.hash;
  go("message", Object.fromEntries(new FormData(event.target)));
  if (location.hash === before) navigate();
};
addEventListener("hashchange", navigate);
follow();
