// The controls that many pages share: filters, clickable rows, menus, forms, copy buttons and downloads.
import { fetchOrThrow, on, onShortcut, showToast } from "./page.js";

// Filters

let isUsingKeyboard = false;
addEventListener("keydown", () => (isUsingKeyboard = true), true);
addEventListener("pointerdown", () => (isUsingKeyboard = false), true);

// Each arrow key changes a closed <select> at once. So with the keyboard, a choice applies only at Enter.
on("change", "[data-filters] :is(select, [type=checkbox])", (control) => {
  if (!isUsingKeyboard || control.type === "checkbox") control.form.requestSubmit();
});
on("keyup", "[data-filters] select", (select, { key }) => {
  if (key === "Enter" && select.selectedIndex !== initialIndex(select)) select.form.requestSubmit();
});

function initialIndex(select) {
  return Math.max(0, [...select.options].findIndex((option) => option.defaultSelected));
}

// Leave empty fields out of the URL.
on("submit", "[data-filters]", (form, event) => {
  event.preventDefault();
  const fields = [...new FormData(form)].filter(([, value]) => value);
  const query = new URLSearchParams(fields).toString();
  location.assign(query ? `${location.pathname}?${query}` : location.pathname);
});

// After the Back button, a page must show its own filters and not the choice that led away from it.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) document.querySelector("[data-filters]")?.reset();
});

if (document.querySelector("#runs[data-live], #filters")) {
  onShortcut("/", () => document.querySelector("[type=search]")?.focus());
}

// Rows, menus and forms

// A click anywhere in a row follows its title, unless it hits another control or selects text.
on("click", "[data-row]", (row, event) => {
  const link = row.querySelector("a.title");
  if (!link || event.target.closest("a, button, input") || !getSelection().isCollapsed) return;
  if (event.ctrlKey || event.metaKey) open(link.href);
  else link.click();
});

on("click", "body", (_, { target }) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(target)) menu.open = false;
  }
});
on("keydown", ".menu", (menu, { key }) => {
  if (key !== "Escape") return;
  menu.open = false;
  menu.querySelector("summary").focus();
});

// A button can need a field that the other buttons of its form do without.
on("click", "button", (button) => {
  if (!button.form?.matches(".scoring")) return;
  for (const field of button.form.querySelectorAll("input")) field.required = field.name === button.dataset.needs;
});

// A form with several actions has no default one. Say so, or Enter would seem to have saved the text.
on("keydown", "input", (field, event) => {
  if (event.key !== "Enter" || event.isComposing || !field.form) return;
  const firstButton = [...field.form.elements].find((control) => control.type === "submit");
  if (!firstButton?.hidden) return;
  event.preventDefault(); // from a checkbox, Chromium would skip that disabled button and press the next one
  showToast("Not sent yet. Choose one of the buttons.");
});

// A form that takes long says so, and cannot be sent a second time meanwhile.
on("submit", "[data-busy]", (form, { submitter }) => {
  submitter.disabled = true;
  showToast(form.dataset.busy);
  addEventListener("pageshow", () => (submitter.disabled = false), { once: true });
});

// Copying and downloading

async function copy(text) {
  if (!navigator.clipboard) throw new Error("This browser copies only on localhost or over HTTPS.");
  await navigator.clipboard.writeText(text);
  showToast("Copied");
}

function showError(error) {
  showToast(error.message);
}

on("click", "[data-copy-beside]", (button) => copy(button.previousElementSibling.textContent).catch(showError));

// Copies the text that a link leads to. Where copying is not possible, the link opens the text instead.
on("click", "[data-copy]", async (link, event) => {
  if (!navigator.clipboard) return;
  event.preventDefault();
  try {
    const response = await fetchOrThrow(link.href);
    await copy(await response.text()).catch(() => location.assign(link.href));
  } catch (error) {
    showError(error);
  }
});

// Fetches the file before saving it, so that an error is shown and is not saved as the file.
on("click", "[data-download]", async (link, event) => {
  event.preventDefault();
  try {
    const response = await fetchOrThrow(link.href);
    const fileName = response.headers.get("content-disposition").match(/filename="(.*)"/)[1];
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    showToast(`Saved ${fileName}`);
  } catch (error) {
    showError(error);
  }
});
