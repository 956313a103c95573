// The form of a replay. It sends only the texts that were changed.
import { ask } from "./page.js";

const form = document.querySelector("[data-replay]");
const element = (id) => document.getElementById(id);
const flagOf = (editor) => editor.parentElement.querySelector("[data-error]");
const isOther = () => form.elements.model.selectedOptions[0].hasAttribute("data-other");

function isEdited(editor) {
  const flag = flagOf(editor);
  return editor.value !== editor.defaultValue.replace(/\r\n?/g, "\n") || Boolean(flag && flag.checked !== flag.defaultChecked);
}

function model() {
  return form.elements.model.value + (isOther() ? form.elements.other.value.trim() : "");
}

function wish() {
  const said = { model: model(), descriptions: Object.create(null), results: {} };
  for (const editor of [...form.querySelectorAll("textarea")].filter(isEdited)) {
    const { field, key } = editor.dataset;
    if (field === "results") said.results[key] = { text: editor.value, is_error: flagOf(editor)?.checked ?? false };
    else if (field === "descriptions") said.descriptions[key] = editor.value;
    else said[field] = editor.value;
  }
  return said;
}

// The tab keeps the last wish, so that the next try starts from it. A browser may refuse storage.
function keep(said) {
  try {
    sessionStorage.setItem("wish", JSON.stringify({ ...said, path: form.dataset.replay }));
  } catch {}
}

function restore() {
  let said;
  try {
    said = JSON.parse(sessionStorage.getItem("wish"));
  } catch {}
  if (said?.path !== form.dataset.replay) return;
  const { model: list, other } = form.elements;
  const options = [...list.options];
  const chosen = options.find(({ value }) => value === said.model) ?? options.find((one) => one.hasAttribute("data-other") && said.model.startsWith(one.value));
  if (chosen) chosen.selected = true;
  other.value = isOther() ? said.model.slice(list.value.length) : "";
  for (const editor of form.querySelectorAll("textarea")) {
    const { field, key } = editor.dataset;
    const edit = !key ? said[field] : Object.hasOwn(said[field], key) ? said[field][key] : undefined;
    if (edit === undefined) continue;
    editor.value = edit.text ?? edit;
    if (flagOf(editor)) flagOf(editor).checked = edit.is_error;
    editor.closest("details")?.setAttribute("open", "");
  }
}

async function post(url, body) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  return (await ask(url, options)).json();
}

function refuse(message) {
  element("refusal").textContent = message;
  element("refusal").hidden = !message;
}

let estimated = "recorded";

async function estimate() {
  const asked = model();
  if (asked === estimated || asked.endsWith("/")) return;
  estimated = asked;
  const cost = await post(form.dataset.estimate, { model: asked }).catch((error) => ({ refusal: error.message }));
  if (asked !== estimated) return;
  element("cost").textContent = cost.amount ?? "–";
  element("basis").textContent = cost.text ?? "";
  refuse(cost.refusal ?? "");
}

function show() {
  form.elements.other.hidden = !isOther();
  form.elements.other.required = isOther();
  for (const editor of form.querySelectorAll("textarea")) {
    editor.parentElement.classList.toggle("is-edited", isEdited(editor));
  }
}

async function run(event) {
  event.preventDefault();
  const button = form.querySelector("button.primary");
  button.disabled = true;
  try {
    const said = wish();
    const { run } = await post(form.dataset.replay, said);
    keep(said);
    location.assign(`/diff?b=${run}`);
  } catch (error) {
    refuse(error.message);
  } finally {
    button.disabled = false;
  }
}

if (form) {
  let waiting;
  const changed = () => {
    show();
    clearTimeout(waiting);
    waiting = setTimeout(estimate, isOther() ? 400 : 0);
  };
  if (location.hash === "#again") restore();
  form.addEventListener("input", changed);
  addEventListener("pageshow", changed);
  form.addEventListener("submit", run);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}
