// Helpers for the other scripts: events, requests and toasts.

/** Calls `callback` now, and again whenever part of the page has been replaced. */
export function onRender(callback) {
  callback();
  document.addEventListener("rendered", callback);
}

/** Tells the other scripts that part of the page has been replaced. */
export function announceRender() {
  document.dispatchEvent(new Event("rendered"));
}

/** Calls `callback` with each fresh copy of the page, before that is merged into the one on show. */
export function onFetch(callback) {
  document.addEventListener("fetched", (event) => callback(event.detail));
}

/** Lets the other scripts change a fresh copy of the page. */
export function announceFetch(page) {
  document.dispatchEvent(new CustomEvent("fetched", { detail: page }));
}

/** Handles an event on any element that matches `selector`, including those that are added later. */
export function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

/** Handles a single-key shortcut, unless the user is typing in a field. */
export function onShortcut(key, handle) {
  document.addEventListener("keydown", (event) => {
    if (event.key !== key || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest("input, textarea, select")) return;
    event.preventDefault();
    handle();
  });
}

/** Like `fetch`, but for any failure it throws an error whose message can be shown to the user. */
export async function fetchOrThrow(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("Playhead is not responding. Check that it is still running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server responded with status ${response.status}.`;
  throw new Error(message[0].toUpperCase() + message.slice(1));
}

let toastTimer;

/** Shows a short message, for long enough to read it. */
export function showToast(text) {
  const toast = document.getElementById("toast");
  toast.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), 2000 + 50 * text.length);
}
