// The server writes times in UTC. This rewrites them in the viewer's time zone and language.
import { onRender } from "./page.js";

// In seconds.
const MINUTE = 60;
const HOUR = 3600;
const DAY = 86400;
const NEEDS_YEAR_AFTER = 300 * DAY;

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const MONTH_AND_DAY = { month: "short", day: "numeric" };
const FULL_DATE = { dateStyle: "medium" };

const formatter = (options) => new Intl.DateTimeFormat(undefined, options).format;
const formatWithZone = formatter({ ...FULL_DATE, timeStyle: "long" });
export const formatFullTime = formatter({ ...FULL_DATE, timeStyle: "medium" });

function formatAge(date) {
  const seconds = (Date.now() - date) / 1000;
  if (seconds < -MINUTE || seconds > NEEDS_YEAR_AFTER) return formatter(FULL_DATE)(date);
  if (seconds < MINUTE) return "just now";
  if (seconds < HOUR) return `${Math.floor(seconds / MINUTE)} min ago`;
  if (seconds <= DAY) return `${Math.floor(seconds / HOUR)} h ago`;
  return formatter({ ...MONTH_AND_DAY, ...CLOCK })(date);
}

/** Formats a label of a chart's time axis, with just enough detail to tell its slots apart. */
function formatAxisLabel(date, slotSeconds, spanSeconds) {
  if (slotSeconds >= DAY) return formatter(spanSeconds > NEEDS_YEAR_AFTER ? FULL_DATE : MONTH_AND_DAY)(date);
  const options = { ...CLOCK };
  if (spanSeconds > DAY) Object.assign(options, MONTH_AND_DAY);
  if (slotSeconds < MINUTE) options.second = "2-digit";
  return formatter(options)(date);
}

function localizeTimes() {
  for (const element of document.querySelectorAll("time[datetime]")) {
    const date = new Date(element.dateTime);
    const text = element.dataset.style === "age" ? formatAge(date) : formatFullTime(date);
    if (element.textContent !== text) element.textContent = text;
    element.title = formatWithZone(date);
  }
  for (const label of document.querySelectorAll("[data-time]")) {
    const { time, slot, span } = label.dataset;
    label.textContent = formatAxisLabel(new Date(time), Number(slot), Number(span));
  }
}

onRender(localizeTimes);
setInterval(localizeTimes, 30_000);
