// A run's transcript: loads stretches as they come into view, follows links to steps, and moves with j and k.
import { ask, drawn, on, onKey, whenDrawn } from "./page.js";

const loads = new WeakMap();
let current = Number(document.querySelector(".step.cause")?.id.slice(5)) || null;

function load(stretch) {
  if (!loads.has(stretch)) loads.set(stretch, fill(stretch));
  return loads.get(stretch);
}

async function fill(stretch) {
  try {
    stretch.innerHTML = await (await ask(stretch.dataset.source)).text();
    delete stretch.dataset.source;
    drawn();
  } catch (error) {
    stretch.firstElementChild.textContent = `${error.message} Reload the page to try again.`;
  }
}

const nearby = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => load(entry.target)),
  { rootMargin: "800px" },
);

function mark() {
  document.querySelector(".step.current")?.classList.remove("current");
  document.querySelector("#bars [aria-current]")?.removeAttribute("aria-current");
  document.getElementById(`step-${current}`)?.classList.add("current");
  document.getElementById(`bar-${current}`)?.setAttribute("aria-current", "step");
}

function keepItsBarInView() {
  const bar = document.getElementById(`bar-${current}`);
  if (!bar) return;
  const list = bar.parentElement;
  const room = Math.min(list.clientHeight, innerHeight - list.getBoundingClientRect().top);
  if (bar.offsetTop < list.scrollTop || bar.offsetTop + bar.offsetHeight > list.scrollTop + room) {
    list.scrollTop = bar.offsetTop - room / 2;
  }
}

async function go(n) {
  current = n;
  const stretch = document.querySelector(`[data-steps~="${n}"]`);
  if (stretch?.dataset.source) await load(stretch);
  const step = document.getElementById(`step-${n}`);
  if (!step || current !== n) return;
  const fold = step.closest("details");
  if (fold) fold.open = true;
  step.scrollIntoView({ block: "start" });
  step.focus({ preventScroll: true });
  mark();
  keepItsBarInView();
}

function move(by) {
  const order = [...document.querySelectorAll("#bars a")].map((bar) => Number(bar.id.slice(4)));
  const next = current === null ? order[0] : order[order.indexOf(current) + by];
  if (!next) return;
  history.replaceState(null, "", `#step-${next}`);
  go(next);
}

function follow() {
  const named = location.hash.match(/^#step-(\d+)$/);
  if (named) go(Number(named[1]));
}

if (document.getElementById("run")) {
  whenDrawn(() => {
    for (const stretch of document.querySelectorAll(".stretch[data-source]")) nearby.observe(stretch);
    mark();
  });
  keepItsBarInView();
  follow();
  addEventListener("hashchange", follow);
  on("click", 'a[href^="#step-"]', (link) => link.hash === location.hash && follow());
  on("click", ".transcript .step", (step) => {
    current = Number(step.id.slice(5));
    mark();
  });
  onKey("j", () => move(1));
  onKey("k", () => move(-1));
}
