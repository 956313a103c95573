// Folds each long text, and adds a button that shows the rest.
import { on, onRender } from "./page.js";

// Whether a text is long depends on the window's width, so it is measured again whenever its size changes.
const resizeObserver = new ResizeObserver((entries) => {
  const measured = entries.map(({ target }) => [target, target.scrollHeight > maxHeight(target)]);
  requestAnimationFrame(() => measured.forEach(([text, isLong]) => setFolded(text, isLong)));
});
const observed = new WeakSet();

function maxHeight(text) {
  return parseFloat(getComputedStyle(text).getPropertyValue("--longest"));
}

function setFolded(text, isLong) {
  if (!text.isConnected) resizeObserver.unobserve(text);
  if (isLong === text.classList.contains("cut")) return;
  text.classList.toggle("cut", isLong);
  text.classList.remove("open");
  if (isLong) {
    text.after(Object.assign(document.createElement("button"), { className: "unfold", textContent: "Show all" }));
  } else {
    text.nextElementSibling?.remove();
  }
}

onRender(() => {
  for (const text of document.querySelectorAll(".text")) {
    if (!observed.has(text)) resizeObserver.observe(text);
    observed.add(text);
  }
});

on("click", ".unfold", (button) => {
  const isOpen = button.previousElementSibling.classList.toggle("open");
  button.textContent = isOpen ? "Show less" : "Show all";
  if (!isOpen) button.scrollIntoView({ block: "nearest" });
});
