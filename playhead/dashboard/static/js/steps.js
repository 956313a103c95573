// A run's transcript: loads its sections as they scroll into view, follows links to steps, and moves with j and k.
import { announceRender, fetchOrThrow, on, onRender, onShortcut } from "./page.js";

const sectionLoads = new WeakMap();
const causeStep = document.querySelector(".step.cause");
let currentNumber = causeStep ? stepNumber(causeStep) : null;

/** Returns the number in an id such as "step-12" or "bar-12". */
function stepNumber(element) {
  return Number(element.id.split("-")[1]);
}

function loadSectionOnce(section) {
  if (!sectionLoads.has(section)) sectionLoads.set(section, loadSection(section));
  return sectionLoads.get(section);
}

async function loadSection(section) {
  try {
    const response = await fetchOrThrow(section.dataset.source);
    section.innerHTML = await response.text();
    delete section.dataset.source;
    announceRender();
  } catch (error) {
    section.lastElementChild.textContent = `${error.message} Reload the page to try again.`;
  }
}

const sectionObserver = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => loadSectionOnce(entry.target)),
  { rootMargin: "800px" },
);

function highlightCurrentStep() {
  document.querySelector(".step.current")?.classList.remove("current");
  document.querySelector("#bars [aria-current]")?.removeAttribute("aria-current");
  document.getElementById(`step-${currentNumber}`)?.classList.add("current");
  document.getElementById(`bar-${currentNumber}`)?.setAttribute("aria-current", "step");
}

/** Marks the step that the answer names. The answer and the step may each arrive after the page. */
function markDecidingStep() {
  const { deciding, role } = document.querySelector("[data-deciding]")?.dataset ?? {};
  for (const element of document.querySelectorAll(".deciding")) element.classList.remove("deciding");
  document.querySelector("#deciding-chip")?.remove();
  document.getElementById(`bar-${deciding}`)?.classList.add("deciding");
  const step = document.getElementById(`step-${deciding}`);
  if (!step) return;
  step.classList.add("deciding");
  const chip = Object.assign(document.createElement("span"), { id: "deciding-chip", className: "chip solid", textContent: role });
  step.querySelector("h2").after(chip);
}

function scrollCurrentBarIntoView() {
  const bar = document.getElementById(`bar-${currentNumber}`);
  if (!bar) return;
  const list = bar.parentElement;
  const visibleHeight = Math.min(list.clientHeight, innerHeight - list.getBoundingClientRect().top);
  const isAbove = bar.offsetTop < list.scrollTop;
  const isBelow = bar.offsetTop + bar.offsetHeight > list.scrollTop + visibleHeight;
  if (isAbove || isBelow) list.scrollTop = bar.offsetTop - visibleHeight / 2;
}

async function goToStep(number) {
  currentNumber = number;
  const section = document.querySelector(`[data-steps~="${number}"]`);
  if (section?.dataset.source) await loadSectionOnce(section);
  const step = document.getElementById(`step-${number}`);
  if (!step || currentNumber !== number) return; // the user may have moved on while it loaded

  const fold = step.closest("details");
  if (fold) fold.open = true;
  step.scrollIntoView({ block: "start" });
  step.focus({ preventScroll: true });
  highlightCurrentStep();
  scrollCurrentBarIntoView();
}

function moveBy(offset) {
  const numbers = [...document.querySelectorAll("#bars a")].map(stepNumber);
  const next = currentNumber === null ? numbers[0] : numbers[numbers.indexOf(currentNumber) + offset];
  if (!next) return;
  history.replaceState(history.state, "", `#step-${next}`);
  goToStep(next);
}

function goToStepInUrl() {
  const match = location.hash.match(/^#step-(\d+)$/);
  if (match) goToStep(Number(match[1]));
}

if (document.getElementById("run")) {
  onRender(() => {
    for (const section of document.querySelectorAll("[data-source]")) sectionObserver.observe(section);
    markDecidingStep();
    highlightCurrentStep();
  });
  scrollCurrentBarIntoView();
  goToStepInUrl();
  addEventListener("hashchange", goToStepInUrl);
  // A link to the step that the URL already names fires no hashchange.
  on("click", 'a[href*="#step-"]', (link) => {
    if (link.href === location.href) goToStepInUrl();
  });
  on("click", ".transcript .step", (step) => {
    currentNumber = stepNumber(step);
    highlightCurrentStep();
  });
  onShortcut("j", () => moveBy(1));
  onShortcut("k", () => moveBy(-1));
}
