const STORAGE_KEY = "muster.theme";
const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

root.dataset.theme = localStorage.getItem(STORAGE_KEY) ?? "system";

/** Switching back to what the system prefers follows the system again. */
export function switchTheme(): void {
  const opposite = systemIsDark.matches ? "light" : "dark";
  root.dataset.theme = root.dataset.theme === opposite ? "system" : opposite;
  localStorage.setItem(STORAGE_KEY, root.dataset.theme);
}
