// Shows the values of a chart's time slot when the pointer is over it, or when the arrow keys select it.
// Left and right move between slots. Up and down move between a slot and its segments.
import { on } from "./page.js";
import { formatFullTime } from "./times.js";

const CHART = ".chart > svg";

function selectSlot(chart, slot) {
  const output = chart.nextElementSibling;
  chart.querySelector(".read")?.classList.remove("read");
  output.textContent = "";
  if (!slot) return;
  slot.classList.add("read");
  output.textContent = `${formatFullTime(new Date(slot.dataset.start))}: ${slot.getAttribute("aria-label")}`;
}

on("pointerover", CHART, (chart, { target }) => selectSlot(chart, target.closest("a")));
on("pointerout", CHART, (chart) => selectSlot(chart, null));
on("focusout", CHART, (chart) => selectSlot(chart, null));

on("keydown", CHART, (chart, event) => {
  const { key } = event;
  const slots = [...chart.querySelectorAll(".column > a:first-child")];
  const selected = chart.querySelector(".read");
  const index = slots.indexOf(selected?.parentNode.firstElementChild);
  if (selected && (key === "ArrowUp" || key === "ArrowDown")) {
    event.preventDefault();
    selectSlot(chart, (key === "ArrowUp" ? selected.nextElementSibling : selected.previousElementSibling) ?? selected);
  }
  if (key === "ArrowRight") selectSlot(chart, slots[index + 1] ?? selected);
  if (key === "ArrowLeft") selectSlot(chart, selected ? (slots[index - 1] ?? selected) : slots.at(-1));
  if (key === "Enter" && selected) location.assign(selected.getAttribute("href"));
});
