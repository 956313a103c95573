// The form that starts a replay from a step. It estimates the cost, and sends only the texts that were edited.
import { fetchOrThrow } from "./page.js";

const STORAGE_KEY = "last-replay";
const TYPING_DELAY_MS = 400;

const form = document.querySelector("[data-replay]");
let estimatedModel = "recorded";
let estimateTimer;

function editors() {
  return [...form.querySelectorAll("textarea")];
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
function isCustomModel() {
  return form.elements.model.selectedOptions[0].hasAttribute("data-other");
}

function selectedModel() {
  const { model, other } = form.elements;
  return isCustomModel() ? model.value + other.value.trim() : model.value;
}

function buildRequest() {
  // `descriptions` has no prototype, because a tool may be named "__proto__".
  const request = { model: selectedModel(), descriptions: Object.create(null), results: {} };
  for (const editor of editors().filter(isEdited)) {
    const { field, key } = editor.dataset;
    if (field === "results") {
      request.results[key] = { text: editor.value, is_error: errorCheckbox(editor)?.checked ?? false };
    } else if (field === "descriptions") {
      request.descriptions[key] = editor.value;
    } else {
      request[field] = editor.value;
    }
  }
  return request;
}

// The tab keeps the last request, so that "Try another change" starts from it. A browser may refuse storage.

function saveRequest(request) {
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ ...request, path: form.dataset.replay }));
  } catch {}
}

function loadRequest() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function restoreRequest() {
  const request = loadRequest();
  if (request?.path !== form.dataset.replay) return;
  restoreModel(request.model);
  for (const editor of editors()) {
    const edit = savedEdit(request, editor.dataset);
    if (edit === undefined) continue;
    editor.value = edit.text ?? edit;
    if (errorCheckbox(editor)) errorCheckbox(editor).checked = edit.is_error;
    editor.closest("details")?.setAttribute("open", "");
  }
}

function savedEdit(request, { field, key }) {
  if (!key) return request[field];
  return Object.hasOwn(request[field], key) ? request[field][key] : undefined;
}

function restoreModel(name) {
  const { model, other } = form.elements;
  const options = [...model.options];
  const listed = options.find((option) => option.value === name);
  const custom = options.find((option) => option.hasAttribute("data-other") && name.startsWith(option.value));
  const option = listed ?? custom;
  if (option) option.selected = true;
  other.value = isCustomModel() ? name.slice(model.value.length) : "";
}

async function postJson(url, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetchOrThrow(url, options);
  return response.json();
}

function showProblem(message) {
  const notice = document.getElementById("refusal");
  notice.textContent = message;
  notice.hidden = !message;
}

async function updateEstimate() {
  const model = selectedModel();
  if (model === estimatedModel || model.endsWith("/")) return;
  estimatedModel = model;
  const cost = await postJson(form.dataset.estimate, { model }).catch((error) => ({ problem: error.message }));
  if (model !== estimatedModel) return; // the user has chosen another model meanwhile
  document.getElementById("cost").textContent = cost.amount ?? "–";
  document.getElementById("basis").textContent = cost.text ?? "";
  showProblem(cost.problem ?? "");
}

function updateForm() {
  form.elements.other.hidden = !isCustomModel();
  form.elements.other.required = isCustomModel();
  for (const editor of editors()) editor.parentElement.classList.toggle("is-edited", isEdited(editor));
  clearTimeout(estimateTimer);
  estimateTimer = setTimeout(updateEstimate, isCustomModel() ? TYPING_DELAY_MS : 0);
}

async function startReplay(event) {
  event.preventDefault();
  const button = form.querySelector("button.primary");
  button.disabled = true;
  try {
    const request = buildRequest();
    const { run } = await postJson(form.dataset.replay, request);
    saveRequest(request);
    location.assign(`/diff?b=${run}`);
  } catch (error) {
    showProblem(error.message);
  } finally {
    button.disabled = false;
  }
}

if (form) {
  if (location.hash === "#again") restoreRequest();
  addEventListener("pageshow", updateForm);
  form.addEventListener("input", updateForm);
  form.addEventListener("submit", startReplay);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}
