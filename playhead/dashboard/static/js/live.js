// Keeps a page up to date by fetching it again. Only the elements that changed are replaced, so that focus,
// selections, open folds and half-written notes survive. Three attributes control this:
//
//   data-polls  Refresh the page while any element has this. "fast" refreshes more often, and "until-ok" reloads
//               the whole page once it stops being an error.
//   data-live   Update this element, which must have an id.
//   data-keyed  Update this element's children one by one, matching them by their ids.
import { announceFetch, announceRender } from "./page.js";

const INTERVAL_MS = 2000;
const FAST_INTERVAL_MS = 400;
const MAX_COUNTED_REFRESH_MS = 5000;

// Each element's HTML as the server sent it, before other scripts changed it.
const servedHtml = new WeakMap();

function rememberServedHtml(element) {
  if (element.matches("[data-keyed]")) [...element.children].forEach(rememberServedHtml);
  else servedHtml.set(element, element.outerHTML);
}

function isBeingEdited(element) {
  const hasFocusedField = element.contains(document.activeElement) && document.activeElement.matches("input, select");
  const textFields = [...element.querySelectorAll("input:not([type=hidden], [type=checkbox])")];
  return hasFocusedField || textFields.some((field) => field.value !== field.defaultValue);
}

function shouldKeep(old, fresh) {
  // The server sends a placeholder for a section of a transcript even after steps.js has loaded it.
  const isSameSection = fresh.dataset.source && old.dataset.fingerprint === fresh.dataset.fingerprint;
  return isSameSection || servedHtml.get(old) === fresh.outerHTML || isBeingEdited(old);
}

function copyAttribute(name, from, to) {
  if (from.hasAttribute(name)) to.setAttribute(name, from.getAttribute(name));
  else to.removeAttribute(name);
}

function copyOpenFolds(from, to) {
  const folds = to.querySelectorAll("details");
  from.querySelectorAll("details").forEach((fold, index) => {
    if (fold.open) folds[index]?.setAttribute("open", "");
  });
}

/** Returns the element to show: the old one, updated if it is keyed, or else the fresh one. `old` may be missing. */
function merge(old, fresh) {
  if (old?.matches("[data-keyed]") && fresh.matches("[data-keyed]")) {
    copyAttribute("data-polls", fresh, old);
    copyAttribute("data-fingerprint", fresh, old);
    mergeChildren(old, [...fresh.children]);
    return old;
  }
  if (old && shouldKeep(old, fresh)) return old;
  rememberServedHtml(fresh);
  if (old) copyOpenFolds(old, fresh);
  return fresh;
}

function mergeChildren(parent, freshChildren) {
  const oldById = new Map([...parent.children].map((child) => [child.id, child]));
  const children = freshChildren.map((child) => merge(oldById.get(child.id), child));
  const kept = new Set(children);
  for (const child of [...parent.children]) {
    if (!kept.has(child)) child.remove();
  }
  // Moving an element would take the focus from it, so only those that are out of place are inserted.
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Returns a function that moves the focus to whatever has replaced the element that has it now. */
function saveFocus() {
  const focused = document.activeElement;
  const container = focused.closest("[id]");
  if (!container) return () => {};
  const candidatesIn = (element) => [element, ...element.querySelectorAll(focused.localName)];
  const index = candidatesIn(container).indexOf(focused);
  return () => {
    const newContainer = document.getElementById(container.id);
    if (!newContainer || document.activeElement === focused) return;
    candidatesIn(newContainer)[index]?.focus({ preventScroll: true });
  };
}

async function refresh() {
  const response = await fetch(location.pathname + location.search);
  const hasLoginExpired = response.status === 401;
  const hasRecovered = response.ok && document.querySelector("[data-polls=until-ok]");
  if (hasLoginExpired || hasRecovered) return location.reload();

  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  announceFetch(page);
  const restoreFocus = saveFocus();
  for (const old of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(old.id);
    if (!fresh) continue;
    const merged = merge(old, fresh);
    if (merged !== old) old.replaceWith(merged);
  }
  announceRender();
  restoreFocus();
}

/** A page that is slow to build is fetched less often. */
function nextDelay(mode, lastRefreshMs) {
  if (mode === "fast") return Math.max(FAST_INTERVAL_MS, lastRefreshMs);
  return Math.max(INTERVAL_MS, 8 * lastRefreshMs);
}

async function poll() {
  let lastRefreshMs = 0;
  while (true) {
    const polling = document.querySelector("[data-polls]");
    if (!polling) return;
    await new Promise((resolve) => setTimeout(resolve, nextDelay(polling.dataset.polls, lastRefreshMs)));
    if (document.hidden) continue;

    const startedAt = performance.now();
    const isOnline = await refresh().then(() => true, () => false);
    document.getElementById("offline").hidden = isOnline;
    lastRefreshMs = Math.min(performance.now() - startedAt, MAX_COUNTED_REFRESH_MS);
  }
}

if (document.querySelector("[data-polls]")) {
  document.querySelectorAll("[data-live]").forEach(rememberServedHtml);
  poll();
}
