// This runs before the page is drawn, so that it never flashes in the other theme.
{
  const root = document.documentElement;
  const stored = (act) => {
    try {
      return act(localStorage);
    } catch {
      return null; // the browser refuses storage
    }
  };
  root.dataset.theme = stored((storage) => storage.getItem("theme")) ?? "";
  document.addEventListener("click", ({ target }) => {
    if (!target.closest("[data-theme-switch]")) return;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = next === system ? "" : next;
    stored((storage) => storage.setItem("theme", root.dataset.theme));
  });
}
