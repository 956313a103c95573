"""Checks that any page must pass. Each returns a list of what is wrong, in words that lead to the element."""

from axe_playwright_python.sync_playwright import Axe

from support.browser import overflows

_SQUEEZED_TEXTS = """() => {
  const found = [];
  const range = document.createRange();
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const text = texts.currentNode.data.trim().replace(/\\s+/g, " ");
    const parent = texts.currentNode.parentElement;
    if (text.length < 6 || !parent.checkVisibility() || parent.closest("svg, .unseen")) continue;
    range.selectNodeContents(texts.currentNode);
    const lines = new Set([...range.getClientRects()].map((box) => Math.round(box.top))).size;
    const isWrappedNarrowly = lines >= 3 && range.getBoundingClientRect().width < 60;
    const isCutShort = parent.clientWidth < 40 && parent.scrollWidth > 2 * parent.clientWidth;
    if (isWrappedNarrowly || isCutShort) found.push(text.slice(0, 40));
  }
  return found;
}"""

# A card may hide what overflows it, and then the page itself does not scroll.
_PAST_THE_EDGE = """() => [...document.querySelectorAll("table, button, input, select, .button, .card")]
  .filter((element) => element.checkVisibility() && !element.closest(".text"))
  .filter((element) => element.getBoundingClientRect().right > innerWidth)
  .map((element) => element.outerHTML.slice(0, 80))"""

_UNSORTABLE_FIGURES = """() => [...document.querySelectorAll("table[data-sortable]")]
  .filter((table) => table.tBodies[0].rows.length > 1)
  .flatMap((table) => [...table.tHead.querySelectorAll("th.number:not(:has(.sort))")])
  .filter((heading) => {
    const cells = [...heading.closest("table").tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
    return cells.some((cell) => /\\d/.test(cell?.textContent));
  })
  .map((heading) => heading.textContent.trim())"""

_AXE_VIOLATIONS = "axe.run({resultTypes: ['violations']}).then((results) => results.violations)"


def layout_problems(page, width):
    """Resize the window, and return what is too wide for it or has too little room to be read."""
    page.set_viewport_size({"width": width, "height": 900})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    problems = [f"squeezed: {text}" for text in page.evaluate(_SQUEEZED_TEXTS)]
    problems += [f"past the edge: {html}" for html in page.evaluate(_PAST_THE_EDGE)]
    if overflows(page):
        problems.append("the page scrolls sideways")
    return [f"at {width} px, {problem}" for problem in problems]


def accessibility_problems(page, scheme):
    """Switch to a colour scheme, and return the serious and critical findings of axe."""
    page.emulate_media(color_scheme=scheme)
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    problems = []
    for violation in page.evaluate(_AXE_VIOLATIONS):
        if violation["impact"] in ("serious", "critical"):
            problems += [f"in {scheme}, {violation['id']}: {node['html'][:120]}" for node in violation["nodes"][:3]]
    return problems


def sorting_problems(page):
    """Return the columns of figures that a sortable table cannot be sorted by."""
    return [f"the column {name} lacks ui.sort_value" for name in page.evaluate(_UNSORTABLE_FIGURES)]
