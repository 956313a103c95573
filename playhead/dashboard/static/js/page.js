// What the other scripts share.

/** Calls back now, and whenever part of the page has been replaced. */
export function whenDrawn(callback) {
  callback();
  document.addEventListener("drawn", callback);
}

export function drawn() {
  document.dispatchEvent(new Event("drawn"));
}

export function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

export function onKey(key, handle) {
  document.addEventListener("keydown", (event) => {
    if (event.key !== key || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest("input, textarea, select")) return;
    event.preventDefault();
    handle();
  });
}

/** Throws the server's own words for an error. */
export async function ask(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("Playhead does not answer. Check that it is still running.");
  });
  if (response.ok) return response;
  const said = await response.json().catch(() => null);
  const message = said?.error?.message ?? `the server answered with ${response.status}.`;
  throw new Error(message[0].toUpperCase() + message.slice(1));
}

let fading;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(fading);
  fading = setTimeout(() => (element.textContent = ""), 2000 + 50 * text.length);
}
