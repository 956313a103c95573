// The server writes times in UTC. This shows them in the viewer's zone.
import { whenDrawn } from "./page.js";

const format = (options) => new Intl.DateTimeFormat(undefined, options).format;
const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DATE = { month: "short", day: "numeric" };
const zoned = format({ dateStyle: "medium", timeStyle: "long" });
export const full = format({ dateStyle: "medium", timeStyle: "medium" });

function age(moment) {
  const seconds = (Date.now() - moment) / 1000;
  if (seconds < -MINUTE || seconds > 300 * DAY) return format({ dateStyle: "medium" })(moment);
  if (seconds > DAY) return format({ ...DATE, ...CLOCK })(moment);
  if (seconds < MINUTE) return "just now";
  return seconds < HOUR ? `${Math.floor(seconds / MINUTE)} min ago` : `${Math.floor(seconds / HOUR)} h ago`;
}

function onAxis(moment, slot, span) {
  if (slot >= DAY) return format(span > 300 * DAY ? { dateStyle: "medium" } : DATE)(moment);
  return format({ ...(span > DAY && DATE), ...CLOCK, ...(slot < MINUTE && { second: "2-digit" }) })(moment);
}

function show() {
  for (const element of document.querySelectorAll("time[datetime]")) {
    const moment = new Date(element.dateTime);
    const text = (element.dataset.style === "age" ? age : full)(moment);
    if (element.textContent !== text) element.textContent = text;
    element.title = zoned(moment);
  }
  for (const label of document.querySelectorAll("[data-time]")) {
    label.textContent = onAxis(new Date(label.dataset.time), +label.dataset.slot, +label.dataset.span);
  }
}

whenDrawn(show);
setInterval(show, 30_000);
