// A long text is cut short, with a button that shows the rest.
import { on, whenDrawn } from "./page.js";

// Whether a text is long depends on the window's width, so it is judged again at each change of size.
const sizes = new ResizeObserver((entries) => {
  const judged = entries.map(({ target }) => [target, target.scrollHeight > longestOf(target)]);
  requestAnimationFrame(() => judged.forEach(([text, isLong]) => fold(text, isLong)));
});

function longestOf(text) {
  return parseFloat(getComputedStyle(text).getPropertyValue("--longest"));
}

function fold(text, isLong) {
  if (!text.isConnected) sizes.unobserve(text);
  if (isLong === text.classList.contains("cut")) return;
  text.classList.toggle("cut", isLong);
  text.classList.remove("open");
  if (isLong) text.after(Object.assign(document.createElement("button"), { className: "unfold", textContent: "Show all" }));
  else text.nextElementSibling?.remove();
}

const watched = new WeakSet();

whenDrawn(() => {
  for (const text of document.querySelectorAll(".text")) {
    if (!watched.has(text)) sizes.observe(text);
    watched.add(text);
  }
});

on("click", ".unfold", (button) => {
  const isOpen = button.previousElementSibling.classList.toggle("open");
  button.textContent = isOpen ? "Show less" : "Show all";
  if (!isOpen) button.scrollIntoView({ block: "nearest" });
});
