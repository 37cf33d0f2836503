// A line chart of the last minutes. The plot stretches, so its labels are HTML.

import { h, svg } from "./dom.js";
import { rate, span } from "./format.js";

const WINDOWS = [30, 60, 120, 180, 240, 300];
const GAP_SECONDS = 5;

/**
 * Each line has a `name`, a `tone` and a value for each time. Nothing is drawn where nothing is
 * known: at a null, or between times that are far apart.
 */
export function chart(title, times, now, lines) {
  const isCurrent = now - times.at(-1) <= GAP_SECONDS;
  const end = isCurrent ? times.at(-1) : now;
  const width = WINDOWS.find((seconds) => seconds >= end - times[0]) ?? WINDOWS.at(-1);
  const top = ceiling(Math.max(0, ...lines.flatMap((line) => line.values)));
  const place = ([time, value]) => [100 + (100 * (time - end)) / width, 100 - (100 * value) / top];
  const legend = ({ name, tone, values }) => {
    const latest = h("strong", {}, rate(isCurrent ? values.at(-1) : null));
    return h("span", { class: `legend ${tone}` }, latest, " ", name);
  };
  const plot = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
    lines
      .toReversed()
      .map((line) => drawn(line.tone, runs(times, line.values, end - width), place)),
  );
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, h("h2", {}, title), lines.map(legend)),
    h(
      "div",
      { class: "y-axis" },
      [top, top / 2, 0].map((value) => h("span", {}, rate(value))),
    ),
    plot,
    h("div", { class: "x-axis" }, h("span", {}, `${span(width)} ago`), h("span", {}, "now")),
  );
}

/** The unbroken stretches of a line, as pairs of a time and a value. */
function runs(times, values, start) {
  const found = [[]];
  times.forEach((time, index) => {
    if (values[index] == null || time - times[index - 1] > GAP_SECONDS) found.push([]);
    if (values[index] != null && time >= start) found.at(-1).push([time, values[index]]);
  });
  return found.filter((run) => run.length);
}

function drawn(tone, stretches, place) {
  const placed = stretches.map((run) => run.map(place));
  const line = placed.map((run) => `M${run.join("L")}h0`); // so that a lone point shows as a dot
  const area = placed.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`);
  return svg(
    "g",
    { class: tone },
    svg("path", { class: "area", d: area.join("") }),
    svg("path", { class: "line", d: line.join("") }),
  );
}

/** A round number above the value, whose half is round too. */
function ceiling(value) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return magnitude * [2, 4, 6, 8, 10].find((step) => step * magnitude >= value);
}
