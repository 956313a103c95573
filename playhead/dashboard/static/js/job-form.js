// The forms that start a job, such as a replay or a proof. Each shows an estimate before anything is spent.
//
//   data-start         Where to post the request. It has each named control, and each text that was edited.
//   data-estimate      Where to post the same request for its estimate.
//   data-earlier       Where to get an earlier request, by the id in `again`. The default is the server's jobs.
//   data-needs-change  The form as it is served asks for nothing, so it has no estimate.
//
// With `?again=JOB` in its URL, the form starts from that job's request.
import { fetchOrThrow, showToast } from "./page.js";

const TYPING_DELAY_MS = 400;

const form = document.querySelector("form[data-start]");
let estimate = { key: null, shown: Promise.resolve() };
let estimateTimer;
let isBudgetChosen = false;
let isStarting = false;
let needsChange = form?.hasAttribute("data-needs-change");

// Reading the form

function editors() {
  return [...form.querySelectorAll("textarea")];
}

function namedControls() {
  return [...form.querySelectorAll("[name]")];
}

/** Returns the checkbox that flags a tool's result as an error, if the editor has one. */
function errorCheckbox(editor) {
  return editor.parentElement.querySelector("[data-error]");
}

function isEdited(editor) {
  const checkbox = errorCheckbox(editor);
  if (checkbox && checkbox.checked !== checkbox.defaultChecked) return true;
  return editor.value !== editor.defaultValue.replace(/\r\n?/g, "\n"); // a textarea normalizes line breaks
}

/** Whether the user chose "Another model on…", and so types the model's name. */
function isCustomModel(control) {
  return control.selectedOptions?.[0].hasAttribute("data-other") ?? false;
}

function customNameField(select) {
  return select.parentElement.querySelector("[data-other-name]");
}

/** Whether the control is a checkbox for true or false. One with a value adds that value to a list. */
function isSwitch(control) {
  return control.type === "checkbox" && !control.hasAttribute("value");
}

function readControl(control) {
  if (isCustomModel(control)) return control.value + customNameField(control).value.trim();
  return control.type === "number" ? control.valueAsNumber : control.value;
}

function buildRequest() {
  const request = {};
  for (const control of namedControls()) {
    if (control.closest("[hidden]") || !control.value) continue;
    if (isSwitch(control)) request[control.name] = control.checked;
    else if (control.type !== "checkbox") request[control.name] = readControl(control);
    else if (control.checked) (request[control.name] ??= []).push(control.value);
  }
  for (const editor of editors().filter(isEdited)) {
    const { field, key } = editor.dataset;
    let edit = editor.value;
    if (field === "results") edit = { text: editor.value, is_error: errorCheckbox(editor)?.checked ?? false };
    // The object has no prototype, because a tool may be named "__proto__".
    if (key) (request[field] ??= Object.create(null))[key] = edit;
    else request[field] = edit;
  }
  return request;
}

// Starting from an earlier job

async function restoreJob(id) {
  const response = await fetchOrThrow((form.dataset.earlier ?? "/api/jobs/") + encodeURIComponent(id));
  const { request } = await response.json();
  for (const control of namedControls()) restoreControl(control, request[control.name] ?? "");
  isBudgetChosen = true;
  needsChange = false;
  for (const editor of editors()) {
    const edit = savedEdit(request, editor.dataset) ?? null;
    if (edit === null) continue;
    editor.value = edit.text ?? edit;
    if (errorCheckbox(editor)) errorCheckbox(editor).checked = edit.is_error;
    editor.closest("details")?.setAttribute("open", "");
  }
}

function savedEdit(request, { field, key }) {
  if (!key) return request[field];
  return Object.hasOwn(request[field] ?? {}, key) ? request[field][key] : null;
}

function restoreControl(control, value) {
  if (isSwitch(control)) control.checked = value === true;
  else if (control.type === "checkbox") control.checked ||= value.includes(control.value);
  else if (control.options) restoreChoice(control, value);
  else control.value = value;
}

function restoreChoice(select, value) {
  const options = [...select.options];
  const listed = options.find((option) => option.value === value);
  const custom = options.find((option) => option.hasAttribute("data-other") && value.startsWith(option.value));
  const option = listed ?? custom;
  if (option) option.selected = true;
  if (isCustomModel(select)) customNameField(select).value = value.slice(select.value.length);
}

// The estimate

async function postJson(url, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetchOrThrow(url, options);
  return response.json();
}

function showProblem(message) {
  const notice = document.getElementById("refusal");
  notice.textContent = message.replace(/^[a-z]+(?=[ :,])/, (word) => word[0].toUpperCase() + word.slice(1));
  notice.hidden = !message;
}

function showQuote(quote) {
  document.getElementById("cost").textContent = quote.amount ?? "–";
  document.getElementById("basis").textContent = quote.text ?? "";
  const toItem = (warning) => Object.assign(document.createElement("li"), { textContent: warning });
  document.getElementById("cautions").replaceChildren(...(quote.warnings ?? []).map(toItem));
  showProblem(quote.problem ?? "");
  if (form.elements.budget && quote.amount && !isBudgetChosen) form.elements.budget.value = quote.budget ?? "";
}

function markEstimating(isBusy) {
  form.querySelector(".estimate").setAttribute("aria-busy", isBusy);
}

async function fetchEstimate(request, key) {
  const quote = await postJson(form.dataset.estimate, request).catch((error) => ({ problem: error.message }));
  if (key !== estimate.key) return; // the user has changed the form meanwhile
  if (quote.problem) estimate.key = null; // it may not last, so the next try asks again
  showQuote(quote);
}

/** Shows the estimate for the form as it is now. The budget is left out, since it changes no estimate. */
async function updateEstimate() {
  clearTimeout(estimateTimer);
  const request = { ...buildRequest(), budget: undefined };
  const key = JSON.stringify(request);
  if (key !== estimate.key) estimate = { key, shown: fetchEstimate(request, key) };
  const awaited = estimate;
  await awaited.shown;
  if (awaited === estimate) markEstimating(false);
}

function updateControls() {
  const simulator = form.querySelector("[data-if-simulating]");
  if (simulator) simulator.hidden = !form.querySelector("[name=simulate]:checked");
  for (const select of form.querySelectorAll(".picker select")) {
    const field = customNameField(select);
    field.hidden = !isCustomModel(select);
    field.required = !field.closest("[hidden]");
  }
  for (const editor of editors()) editor.parentElement.classList.toggle("is-edited", isEdited(editor));
}

function scheduleEstimate(delay) {
  clearTimeout(estimateTimer);
  const canEstimate = !needsChange && !form.querySelector(":required:invalid");
  markEstimating(canEstimate);
  if (canEstimate) estimateTimer = setTimeout(updateEstimate, delay);
}

// Starting the job

function setStarting(value) {
  isStarting = value;
  form.querySelector("button.primary").setAttribute("aria-disabled", value);
}

/** Returns whether the user has already seen the estimate for the form as it is now. If not, it is shown now. */
async function hasSeenEstimate() {
  const cost = document.getElementById("cost");
  const seen = cost.textContent;
  await updateEstimate();
  if (cost.textContent === "–") return false;
  if (cost.textContent !== seen) showToast(`The estimate is ${cost.textContent}. Press the button again to start.`);
  return cost.textContent === seen;
}

async function startJob(event) {
  event.preventDefault();
  if (isStarting) return;
  setStarting(true);
  try {
    if (await hasSeenEstimate()) {
      const started = await postJson(form.dataset.start, buildRequest());
      return location.assign(`/jobs/${started.id ?? started.run}`); // a replay's new run has its job's id
    }
  } catch (error) {
    showProblem(error.message);
  }
  setStarting(false);
}

function refreshForm() {
  updateControls();
  scheduleEstimate(0);
}

if (form) {
  addEventListener("pageshow", (event) => {
    if (event.persisted) setStarting(false); // the user has come back from the job's page
    refreshForm();
  });
  form.addEventListener("submit", startJob);
  form.addEventListener("input", ({ target }) => {
    if (target.name === "budget") isBudgetChosen = true;
    if (target.matches("textarea, [name=model]")) needsChange = false;
    updateControls();
    scheduleEstimate(target.matches("select, [type=checkbox]") ? 0 : TYPING_DELAY_MS);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });

  const earlierJob = new URLSearchParams(location.search).get("again");
  if (earlierJob) restoreJob(earlierJob).then(refreshForm, () => showToast("The server no longer has your earlier edits."));
}
