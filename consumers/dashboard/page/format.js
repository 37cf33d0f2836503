// Numbers and times as people read them.

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

export const number = (value) => (value == null ? "–" : value.toLocaleString("en"));

export const rate = (value) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function span(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / size)} ${unit}`;
}

export const clock = (time) => new Date(time).toLocaleTimeString("en", { hourCycle: "h23" });

export const dateAndTime = (time) => new Date(time).toLocaleString();

export function relative(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (Math.abs(seconds) < 1) return "now";
  return seconds > 0 ? `${span(seconds)} ago` : `in ${span(-seconds)}`;
}
