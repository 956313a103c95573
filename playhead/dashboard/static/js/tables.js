// Sorts tables, and stacks the rows of a table that is too wide for its place into labelled cards.
//
// Stacking needs no markup. Sorting in the browser needs these attributes:
//
//   data-sortable  On a table that has all of its rows. The value "part" is for a list that was cut short, and the
//                  table then says that it sorted only the rows shown. A list with pages is sorted by the server.
//   data-value     On a cell or inside it: the number to sort by, or nothing if that is unknown. A cell with a
//                  <time>, a plain count or a name needs none.
import { on, onFetch, onRender } from "./page.js";

const UNKNOWN = document.documentElement.dataset.unknown;
const PLAIN_COUNT = /^\d[\d,]*$/;
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

const headingsOf = (table) => [...(table.tHead?.rows[0]?.cells ?? [])];
const rowsOf = (table) => [...(table.tBodies[0]?.rows ?? [])];
const textOf = (element) => element.textContent.trim();

/** Returns what a cell is sorted by: a number, a text, or null if its value is unknown. */
function valueOf(cell) {
  if (!cell) return null;
  const holder = cell.closest("[data-value]") ?? cell.querySelector("[data-value]");
  if (holder) return holder.dataset.value === "" ? null : Number(holder.dataset.value);
  const time = cell.querySelector("time[datetime]");
  if (time && cell.matches(".number")) return Date.parse(time.dateTime);
  const text = textOf(cell.querySelector(".title") ?? cell);
  if (cell.matches(".number") && PLAIN_COUNT.test(text)) return Number(text.replaceAll(",", ""));
  return text === "" || text === UNKNOWN ? null : text;
}

const valuesIn = (table, column) => rowsOf(table).map((row) => valueOf(row.cells[column]));
const isText = (value) => typeof value === "string";

/** A figure that has only its text, such as "1.2 s", would sort wrongly, so its column cannot be sorted. */
function canSortBy(table, heading) {
  const cells = rowsOf(table).map((row) => row.cells[heading.cellIndex]);
  const lacksValue = (cell) => cell?.matches(".number, .rate") && isText(valueOf(cell));
  const hasName = textOf(heading) !== "" && !heading.matches(".plot");
  return hasName && !cells.some(lacksValue) && cells.some((cell) => valueOf(cell) !== null);
}

/** Unknown values come last in both directions. */
function compareValues(first, second, direction) {
  if (first === null || second === null) return (first === null) - (second === null);
  const difference = isText(first) || isText(second) ? compareText(first, second) : first - second;
  return direction === "ascending" ? difference : -difference;
}

function sortRows(table, { column, direction }) {
  const rows = rowsOf(table);
  const values = new Map(rows.map((row) => [row, valueOf(row.cells[column])]));
  const sorted = rows.toSorted((first, second) => compareValues(values.get(first), values.get(second), direction));
  // Moving a row would take the focus from it.
  if (sorted.some((row, index) => row !== rows[index])) table.tBodies[0].append(...sorted);
}

/** Returns a name for a table that stays the same when the page is fetched again. */
function nameOf(table) {
  const columnsOf = (other) => headingsOf(other).map(textOf).join("|");
  const alike = [...table.ownerDocument.querySelectorAll("table")].filter((other) => columnsOf(other) === columnsOf(table));
  return `${columnsOf(table)}|${alike.indexOf(table)}`;
}

// The chosen orders are kept in the browser's history, so they are still there after Back or a reload.
const orderOf = (table) => history.state?.orders?.[nameOf(table)];

function saveOrder(table, order) {
  const orders = { ...history.state?.orders, [nameOf(table)]: order };
  history.replaceState({ ...history.state, orders }, "");
}

function addSortButtons(table) {
  if (rowsOf(table).length < 2) return;
  for (const heading of headingsOf(table)) {
    if (heading.querySelector(".sort") || !canSortBy(table, heading)) continue;
    const button = Object.assign(document.createElement("button"), { className: "sort", type: "button" });
    button.append(...heading.childNodes);
    heading.append(button);
  }
}

function showOrder(table) {
  const order = orderOf(table);
  if (!order) return;
  sortRows(table, order);
  for (const heading of headingsOf(table)) {
    heading.ariaSort = heading.cellIndex === order.column ? order.direction : null;
  }
  if (table.dataset.sortable === "part") {
    table.createCaption().textContent = `Only these ${rowsOf(table).length} rows are sorted. The list has more.`;
  }
}

/** Figures start with the largest, and names with A. A second click turns the order around. */
function nextDirection(table, heading) {
  if (heading.ariaSort) return heading.ariaSort === "ascending" ? "descending" : "ascending";
  return valuesIn(table, heading.cellIndex).some(isText) ? "ascending" : "descending";
}

on("click", "button.sort", (button) => {
  const heading = button.closest("th");
  const table = heading.closest("table");
  saveOrder(table, { column: heading.cellIndex, direction: nextDirection(table, heading) });
  showOrder(table);
});

// Sorting the fresh rows before they are merged lets those that did not change stay where they are.
onFetch((page) => {
  for (const table of page.querySelectorAll("table[data-sortable]")) {
    const order = orderOf(table);
    if (order) sortRows(table, order);
  }
});

/** Gives each cell its column's heading, which the style sheet shows when the table is stacked. */
function labelCells(table) {
  const labels = headingsOf(table).map((heading) => heading.dataset.label ?? textOf(heading));
  for (const row of rowsOf(table)) {
    let column = 0;
    for (const cell of row.cells) {
      if (cell.colSpan === 1) cell.dataset.label ??= labels[column] ?? "";
      cell.classList.toggle("blank", textOf(cell) === "" && !cell.querySelector("svg, input, button, img"));
      column += cell.colSpan;
    }
  }
}

// The width that each table had to fit when it was last measured.
const measuredWidths = new WeakMap();

function stackIfTooWide(table) {
  const width = table.parentElement.clientWidth;
  if (table.matches(".stacked") && measuredWidths.get(table) === width) return;
  measuredWidths.set(table, width);

  // Trying the other layout changes the page's height for a moment, which would move the reader's place.
  const { scrollX, scrollY } = window;
  table.classList.remove("stacked");
  table.classList.toggle("stacked", table.offsetWidth > width);
  if (window.scrollY !== scrollY) scrollTo(scrollX, scrollY);
}

// A table in a model's answer is the user's content, and scrolls instead.
const pageTables = () => [...document.querySelectorAll("table:not(.text table)")];
const measureTables = () => pageTables().forEach(stackIfTooWide);

onRender(() => {
  for (const table of pageTables()) {
    labelCells(table);
    if (table.matches("[data-sortable]")) {
      addSortButtons(table);
      showOrder(table);
    }
  }
  measureTables();
});
addEventListener("resize", measureTables);
addEventListener("toggle", measureTables, true);
