// A long text is cut short, with a button that shows the rest.
import { on, whenDrawn } from "./page.js";

const SLACK = 60; // pixels; a button is not worth less

const sizes = new ResizeObserver((entries) => {
  const overflows = entries.map(({ target }) => [target, target.scrollHeight - target.clientHeight]);
  for (const [text, over] of overflows) {
    if (over <= 0) continue;
    sizes.unobserve(text);
    requestAnimationFrame(() => (over < SLACK ? text.classList.add("open") : cut(text)));
  }
});

function cut(text) {
  text.classList.add("cut");
  text.after(Object.assign(document.createElement("button"), { className: "unfold", textContent: "Show all" }));
}

whenDrawn(() => {
  for (const text of document.querySelectorAll(".text:not(.cut, .open)")) sizes.observe(text);
});

on("click", ".unfold", (button) => {
  const isOpen = button.previousElementSibling.classList.toggle("open");
  button.textContent = isOpen ? "Show less" : "Show all";
  if (!isOpen) button.scrollIntoView({ block: "nearest" });
});
