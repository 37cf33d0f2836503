// Follows the app, and shows the view that the address names.
//
// A live view is a function of the overview, and is redrawn with it. Any other view asks the
// server once, so that nothing moves under an operator who is choosing what to replay or discard.
// Such a view says how old it is, and so does a live one that has fallen behind.

import { getOverview } from "./api.js";
import { byId, fill, patch } from "./dom.js";
import { span } from "./format.js";
import { drawFrame, signIn } from "./frame.js";
import { empty, failure, go, panel } from "./parts.js";
import { data } from "./views/data.js";
import { deadLetter } from "./views/dead-letter.js";
import { deadLetters } from "./views/dead-letters.js";
import { handlers } from "./views/handlers.js";
import { message } from "./views/message.js";
import { messages } from "./views/messages.js";
import { outbox } from "./views/outbox.js";
import { steps } from "./views/steps.js";
import { workers } from "./views/workers.js";

const LIVE = new Map(Object.entries({ handlers, workers, outbox }));
const LOADED = new Map(
  Object.entries({ letters: deadLetters, letter: deadLetter, steps, message, messages, data }),
);
const POLL_MS = 1000;
const SILENT_MS = 3000;
const KEPT_SECONDS = 300;
const STALE_SECONDS = 8;

const main = document.querySelector("main");
const secondsSince = (moment) => (Date.now() - moment) / 1000;

let overview = null;
let receivedAt = 0;
let points = [];
let loading = null;
let loadedAt = null;
let awaitsRecovery = false;

function route() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const isKnown = LIVE.has(name) || LOADED.has(name);
  return {
    name: isKnown ? name : "handlers",
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

async function render(name, query) {
  if (LOADED.has(name)) return LOADED.get(name)(query, show, overview.status?.handlers ?? []);
  if (!overview.status)
    return panel(empty("Waiting for the store", "This fills in once it answers."));
  const now = overview.time + secondsSince(receivedAt);
  return LIVE.get(name)({ ...overview, points, now }, query);
}

async function show() {
  const { name, query } = route();
  const turn = (loading = Symbol());
  main.ariaBusy = LOADED.has(name);
  let fault = null;
  const content = await render(name, query).catch((error) => {
    fault = error;
    return panel(failure(error, show));
  });
  if (turn !== loading) return;
  loading = null;
  loadedAt = fault ? null : Date.now();
  awaitsRecovery = !!fault && (!fault.status || fault.status === 503);
  const focused = main.contains(document.activeElement) && document.activeElement;
  (LIVE.has(name) ? patch : fill)(main, content);
  main.ariaBusy = false;
  if (focused && !focused.isConnected) (byId(focused.id) ?? main).focus({ preventScroll: true });
  drawAge();
}

function drawAge() {
  const age = loadedAt && secondsSince(loadedAt);
  const isLive = LIVE.has(route().name);
  const isOld = age > STALE_SECONDS;
  const note = `Loaded ${isOld ? `${span(age)} ago` : "just now"}.`;
  const why = isLive ? "Waiting for newer figures." : "This view does not update by itself.";
  patch(byId("age"), loadedAt && (isLive ? isOld : byId("refresh")) && `${note} ${why}`);
  byId("age").className = isOld ? "warn" : "muted";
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
    fill(main, panel(empty("Loading…")));
    if (main.dataset.view) main.focus({ preventScroll: true });
    main.dataset.view = name;
    main.classList.toggle("live", LIVE.has(name));
    loadedAt = null;
    drawAge();
    scrollTo(0, 0);
  }
  show();
}

/** Why the overview is out of date, as the server sees it. */
function outageOf({ store_error, age }) {
  if (store_error) return ["The store is down.", store_error];
  if (age > STALE_SECONDS) return ["The store or the broker is slow.", `No word for ${span(age)}.`];
  return null;
}

function redraw(outage) {
  drawFrame(overview, outage);
  drawAge();
  const mayRetry = awaitsRecovery && !outage;
  if (overview && !loading && (LIVE.has(route().name) || mayRetry)) show();
}

async function poll() {
  const isFirst = !overview;
  const warn = () => redraw(["Disconnected.", "The dashboard's server has stopped answering."]);
  const alarm = setTimeout(warn, SILENT_MS);
  overview = await getOverview(points.at(-1)?.time).finally(() => clearTimeout(alarm));
  receivedAt = Date.now();
  points = [...points, ...overview.points].filter(
    (one) => one.time >= overview.time - KEPT_SECONDS,
  );
  if (isFirst) navigate();
  redraw(outageOf(overview));
}

async function follow() {
  let refusals = 0;
  for (;;) {
    try {
      await poll();
      refusals = 0;
    } catch (error) {
      if (error.status === 401) {
        overview = loading = loadedAt = null;
        redraw(null);
        await signIn(main, refusals++ > 0);
        fill(main);
        continue;
      }
      redraw(["Disconnected.", error.message]);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

byId("search").onsubmit = (event) => {
  event.preventDefault();
  const before = location.hash;
  go("message", Object.fromEntries(new FormData(event.target)));
  if (location.hash === before) navigate();
};
addEventListener("hashchange", navigate);
follow();
