// Each handler's messages and flow control, with charts of throughput and backlog.

import { post } from "../api.js";
import { chart } from "../chart.js";
import { directly, tell } from "../dialogs.js";
import { h } from "../dom.js";
import { counted, number, rate, relative, sum } from "../format.js";
import {
  actions,
  address,
  badge,
  button,
  card,
  code,
  deadLetterLink,
  detail,
  empty,
  heading,
  link,
  messageLink,
  muted,
  panel,
  prose,
  table,
  time,
} from "../parts.js";

const LATE_TICK_MS = 10_000;
const STOPS = { paused: "which is paused", breaker: "whose breaker is open" };

export function handlers({ status, throughput, points, now }, { chart: chosen }) {
  const about = chosen
    ? ["The charts show ", code(chosen), ". ", link("handlers", {}, "Show all handlers")]
    : "The charts show all handlers. Choose one to see it alone.";
  return [
    heading("Handlers", about),
    charts(points, now, chosen),
    panel(
      status.handlers.length
        ? handlerTable(status, throughput, chosen)
        : empty("No handlers", "This app only publishes."),
    ),
    status.held_keys.length > 0 && blockedKeys(status.held_keys),
    status.schedules.length > 0 && scheduleCard(status),
    status.outbox.timers > 0 && timers(status.outbox),
  ];
}

function charts(points, now, chosen) {
  const times = points.map((point) => point.time);
  const samples = points.map((point) =>
    point.samples.filter((one) => !chosen || one.handler === chosen),
  );
  const backlogs = (chosen ? samples.map(([one]) => one) : points).map(
    (one) => one?.backlog ?? null,
  );
  const line = (name, tone, pick) => ({
    name,
    tone,
    values: samples.map((all) =>
      all.length && all.every((one) => one.rates) ? sum(all.map((one) => pick(one.rates))) : null,
    ),
  });
  return h(
    "div",
    { class: "pair" },
    chart("Throughput per second", times, now, [
      line("done", "good", (rates) => rates.done),
      line("duplicate", "plain", (rates) => rates.duplicate),
      line("deferred", "info", (rates) => rates.deferred),
      line("retried or dead", "bad", (rates) => rates.waiting + rates.dead),
    ]),
    chart("Backlog", times, now, [{ name: "in the broker", tone: "info", values: backlogs }]),
  );
}

const figure = (count) => (count ? number(count) : muted(number(count)));

function handlerTable({ handlers, workers, schedules }, throughput, chosen) {
  const name = (one) =>
    h(
      "a",
      {
        class: "name",
        href: address("handlers", { chart: one.name === chosen ? null : one.name }),
        "aria-current": one.name === chosen && "true",
      },
      one.name,
    );
  const source = (one) =>
    schedules.some((each) => each.handler === one.name) ? "on a schedule" : one.topics.join(", ");
  const listed = (count, view, query, tone) =>
    count ? h("a", { class: tone, href: address(view, query) }, number(count)) : figure(0);
  const inState = (state, one, count) => listed(count, "messages", { state, handler: one.name });
  return table(handlers, [
    ["Handler", (one) => [name(one), detail(source(one))], "wide"],
    ["State", (one) => state(one, workers), "wide"],
    ["Done/s", (one) => rate(throughput[one.name]?.done), "figure"],
    ["Backlog", (one) => figure(one.backlog), "figure"],
    ["Running", (one) => inState("running", one, one.claims.running), "figure"],
    ["Claimed", claimed, "figure"],
    ["Waiting", (one) => inState("waiting", one, one.waiting), "figure"],
    ["Dead", (one) => listed(one.dead, "letters", { handler: one.name }, "bad"), "figure"],
    ["Workers", (one) => figure(one.workers), "figure"],
    ["", (one) => one.queue && switches(one), "figure"],
  ]);
}

const claimed = ({ claims }) => [
  figure(claims.claimed),
  ["orphaned", "aborting"].map(
    (kind) => claims[kind] > 0 && h("div", { class: "warn" }, `${number(claims[kind])} ${kind}`),
  ),
];

function state(one, workers) {
  const until = one.breaker_open_until;
  const isHeard = workers.some((each) => each.state === "live" && each.handlers.includes(one.name));
  const obstacles = [
    one.paused && "paused",
    one.rewinding && "rewinding",
    until && "breaker open",
    one.stopped_by.length > 0 && "stopped",
    !isHeard && (!one.in_app ? "not in the app" : one.workers ? "worker late" : "no worker"),
  ].filter(Boolean);
  const trial = until && (new Date(until) > Date.now() ? relative(until) : "now");
  return [
    (obstacles.length ? obstacles : [one.in_app ? "active" : "not in the app"]).map(badge),
    one.stopped_by.map(({ handler, reason }) =>
      detail(`shares its queue with ${handler}, ${STOPS[reason]}`),
    ),
    until && detail(`${counted(one.failures_in_a_row, "failure")} in a row; next try ${trial}`),
    one.rate && detail(`limited to ${one.rate}${String(one.rate).includes("/") ? "" : "/s"}`),
    one.batch && detail(`batches of up to ${number(one.batch.size)}`),
  ];
}

/** Two buttons that keep their places, so that a second click cannot undo the first. */
function switches({ name, paused, breaker_open_until }) {
  const control = (label, change, applies, news, noNews) => {
    const act = async () => {
      const { changed } = await post(change, { handler: name });
      tell(changed ? news : noNews);
    };
    // Not `disabled`, which would take the focus away.
    const attributes = { "aria-label": `${label} ${name}`, "aria-disabled": String(!applies) };
    return button(label, applies ? directly(act) : null, attributes);
  };
  const pausedNews = `Paused ${name}. Runs that have begun will finish.`;
  const resumedNews = `Resumed ${name}${breaker_open_until ? ", and closed its breaker" : ""}.`;
  const isStopped = paused || breaker_open_until;
  return actions(
    control("Pause", "pause", !paused, pausedNews, `Handler ${name} is paused already.`),
    control("Resume", "resume", isStopped, resumedNews, `Handler ${name} is not paused.`),
  );
}

function timers({ timers: count, more_timers }) {
  const text = `${more_timers ? "More than " : ""}${counted(count, "timer")} pending`;
  return card("Timers", link("outbox", {}, text));
}

function scheduleCard({ schedules, time: now }) {
  const next = ({ next_tick: tick }) =>
    tick && [time(tick), new Date(now) - new Date(tick) > LATE_TICK_MS && [" ", badge("late")]];
  return card(
    "Schedules",
    null,
    table(schedules, [
      ["Schedule", (one) => one.handler],
      ["When", (one) => code(one.schedule), "wide"],
      ["Last tick", (one) => time(one.last_tick) ?? muted("none yet")],
      ["Next tick", next],
    ]),
  );
}

function blockedKeys(keys) {
  const blocker = ({ held_by: first }) => [
    first.state === "dead" ? deadLetterLink(first) : messageLink(first),
    " ",
    badge(first.state),
  ];
  return card(
    "Blocked keys",
    muted("Ordering keys whose first message is dead or waits for a retry"),
    table(keys, [
      ["Key", (one) => code(one.key)],
      ["Handler", (one) => one.handler],
      ["Waiting", (one) => number(one.behind), "figure"],
      ["Blocked by", blocker, "wide"],
      ["Error", (one) => prose(one.held_by.error), "whole"],
    ]),
  );
}
