// Keeps a page up to date while it has a `data-polls` element. Only what has changed is replaced, so that focus,
// selections, open folds and half-written notes stay. The children of a `data-keyed` element are told apart by id.
import { drawn } from "./page.js";

const [USUAL_MS, FAST_MS] = [2000, 400];
const served = new WeakMap(); // each element's HTML as it came, before other scripts touched it

function remember(element) {
  if (element.matches("[data-keyed]")) [...element.children].forEach(remember);
  else served.set(element, element.outerHTML);
}

function isInUse(element) {
  const fields = [...element.querySelectorAll("input:not([type=hidden], [type=checkbox])")];
  const isOpen = element.contains(document.activeElement) && document.activeElement.matches("input, select");
  return isOpen || fields.some((field) => field.value !== field.defaultValue);
}

/** Returns the element that is to stand in the page. */
function merged(old, fresh) {
  if (old?.matches("[data-keyed]") && fresh.matches("[data-keyed]")) {
    for (const name of ["data-polls", "data-stamp"]) {
      if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
      else old.removeAttribute(name);
    }
    mergeChildren(old, [...fresh.children]);
    return old;
  }
  const isLoaded = fresh.dataset.source && old?.dataset.stamp === fresh.dataset.stamp;
  if (old && (isLoaded || served.get(old) === fresh.outerHTML || isInUse(old))) return old;
  remember(fresh);
  const folds = fresh.querySelectorAll("details");
  old?.querySelectorAll("details").forEach((fold, place) => fold.open && folds[place]?.setAttribute("open", ""));
  return fresh;
}

function mergeChildren(parent, fresh) {
  const byId = new Map([...parent.children].map((child) => [child.id, child]));
  const wanted = fresh.map((child) => merged(byId.get(child.id), child));
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Returns a function that gives the focus to whatever has taken the place of the element that has it now. */
function noteFocus() {
  const focused = document.activeElement;
  const owner = focused.closest("[id]");
  const alike = (within) => [within, ...within.querySelectorAll(focused.localName)];
  const place = owner && alike(owner).indexOf(focused);
  return () => {
    const heir = owner && document.activeElement !== focused && document.getElementById(owner.id);
    if (heir) alike(heir)[place]?.focus({ preventScroll: true });
  };
}

async function refresh() {
  const response = await fetch(location.pathname + location.search);
  if (response.status === 401) return location.reload(); // the login has run out
  if (response.ok && document.querySelector("[data-polls=until-ok]")) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const focusAgain = noteFocus();
  for (const old of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(old.id);
    const standing = fresh ? merged(old, fresh) : old;
    if (standing !== old) old.replaceWith(standing);
  }
  focusAgain();
  drawn();
}

async function poll() {
  let spent = 0;
  for (let polling; (polling = document.querySelector("[data-polls]")); ) {
    const isFast = polling.dataset.polls === "fast";
    // A page that is slow to make is asked for less often.
    await new Promise((wake) => setTimeout(wake, isFast ? Math.max(FAST_MS, spent) : Math.max(USUAL_MS, 8 * spent)));
    if (document.hidden) continue;
    const began = performance.now();
    const isOnline = await refresh().then(() => true, () => false);
    document.getElementById("offline").hidden = isOnline;
    spent = Math.min(performance.now() - began, 5000);
  }
}

if (document.querySelector("[data-polls]")) {
  document.querySelectorAll("[data-live]").forEach(remember);
  poll();
}
