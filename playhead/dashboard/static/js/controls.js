// Filters, rows, copying and downloads.
import { ask, on, onKey, toast } from "./page.js";

let isTyping = false;
addEventListener("keydown", () => (isTyping = true), true);
addEventListener("pointerdown", () => (isTyping = false), true);

// An arrow key changes a closed list at once, so the keyboard applies a choice with Enter.
on("change", "[data-filters] :is(select, [type=checkbox])", (control) => {
  if (!isTyping || control.type === "checkbox") control.form.requestSubmit();
});
on("keyup", "[data-filters] select", (select, { key }) => {
  if (key === "Enter" && select.selectedIndex !== startOf(select)) {
    select.form.requestSubmit();
  }
});

function startOf(select) {
  return Math.max(0, [...select.options].findIndex((option) => option.defaultSelected));
}

on("submit", "[data-filters]", (form, event) => {
  event.preventDefault();
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value)).toString();
  location.assign(location.pathname + (query && `?${query}`));
});

// Coming back to a page must show its own filters, and not the choice that led away from it.
addEventListener("pageshow", ({ persisted }) => persisted && document.querySelector("[data-filters]")?.reset());

if (document.querySelector("#runs[data-live]")) onKey("/", () => document.querySelector("[type=search]")?.focus());

on("click", "[data-row]", (row, event) => {
  const link = row.querySelector("a.title");
  if (!link || event.target.closest("a, button, input") || !getSelection().isCollapsed) return;
  if (event.ctrlKey || event.metaKey) open(link.href);
  else link.click();
});

on("click", "body", (_, { target }) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});
on("keydown", ".menu", (menu, { key }) => {
  if (key !== "Escape") return;
  menu.open = false;
  menu.querySelector("summary").focus();
});

async function copy(text) {
  if (!navigator.clipboard) throw new Error("This browser copies only on localhost or over HTTPS.");
  await navigator.clipboard.writeText(text);
  toast("Copied");
}

const tell = (error) => toast(error.message);

on("click", "[data-copy-beside]", (button) => copy(button.previousElementSibling.textContent).catch(tell));

on("click", "[data-copy]", async (link, event) => {
  if (!navigator.clipboard) return; // the link opens the text instead
  event.preventDefault();
  try {
    const text = await (await ask(link.href)).text();
    await copy(text).catch(() => location.assign(link.href));
  } catch (error) {
    tell(error);
  }
});

// Fetched first, so that a refusal is shown and is not saved as a file.
on("click", "[data-download]", async (link, event) => {
  event.preventDefault();
  try {
    const response = await ask(link.href);
    const download = response.headers.get("content-disposition").match(/filename="(.*)"/)[1];
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    toast(`Saved ${download}, with the tape and its case`);
  } catch (error) {
    tell(error);
  }
});
