// A browser shows a `title` only under a mouse. This also shows it when its element is tapped or tabbed to.
import { onRender, showToast } from "./page.js";

// A control explains itself when it is used, and a row leads to a page with its details.
const HINTED = "[title]:not([title=''], a, button, input, select, summary, time, a *, summary *, [data-row] *)";

onRender(() => {
  for (const element of document.querySelectorAll(HINTED)) element.tabIndex = 0;
});

document.addEventListener("focusin", ({ target }) => {
  if (target.matches(HINTED)) showToast(target.title);
});
