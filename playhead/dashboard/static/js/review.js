// The keyboard shortcuts of the review page. Each control names its key in `data-key`.
import { on, onShortcut } from "./page.js";

let isLeaving = false;

for (const control of document.querySelectorAll("[data-key]")) {
  onShortcut(control.dataset.key, () => {
    if (control.matches("input")) {
      control.focus();
    } else if (!isLeaving) {
      // A second key, pressed before the next run has loaded, would otherwise replace the verdict on this one.
      isLeaving = true;
      control.click();
    }
  });
}

// The browser's Back button can restore this page as it was left.
addEventListener("pageshow", () => (isLeaving = false));

on("keydown", "input[data-key]", (note, event) => {
  const isDone = event.key === "Escape" || (event.key === "Enter" && !event.isComposing);
  if (isDone) note.blur();
});
