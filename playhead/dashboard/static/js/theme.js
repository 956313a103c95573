// Applies the light or dark theme that the user chose. It runs before the page is drawn, so the page never flashes.
// An empty theme follows the system's. The braces keep these names out of the global scope.
{
  const root = document.documentElement;

  // A browser may refuse storage. The choice then lasts only for this page.
  const loadTheme = () => {
    try {
      return localStorage.getItem("theme") ?? "";
    } catch {
      return "";
    }
  };
  const saveTheme = (theme) => {
    try {
      localStorage.setItem("theme", theme);
    } catch {}
  };

  root.dataset.theme = loadTheme();
  document.addEventListener("click", ({ target }) => {
    if (!target.closest("[data-theme-switch]")) return;
    const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const currentTheme = root.dataset.theme || systemTheme;
    const nextTheme = currentTheme === "dark" ? "light" : "dark";
    root.dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
    saveTheme(root.dataset.theme);
  });
}
