// Reads out a chart's slot under the pointer, or the one that the arrow keys have reached.
import { on } from "./page.js";
import { full } from "./times.js";

function read(chart, slot) {
  chart.querySelector(".read")?.classList.remove("read");
  slot?.classList.add("read");
  const text = slot ? `${full(new Date(slot.dataset.start))}: ${slot.getAttribute("aria-label")}` : "";
  chart.nextElementSibling.textContent = text;
}

on("pointerover", ".chart > svg", (chart, { target }) => read(chart, target.closest("a")));
on("pointerout", ".chart > svg", (chart) => read(chart, null));
on("focusout", ".chart > svg", (chart) => read(chart, null));
on("keydown", ".chart > svg", (chart, { key }) => {
  const slots = [...chart.querySelectorAll("a")];
  const place = slots.indexOf(chart.querySelector(".read"));
  if (key === "ArrowRight") read(chart, slots[Math.min(place + 1, slots.length - 1)]);
  if (key === "ArrowLeft") read(chart, slots.at(place < 0 ? -1 : Math.max(place - 1, 0)));
  if (key === "Enter" && place >= 0) location.assign(slots[place].getAttribute("href"));
});
