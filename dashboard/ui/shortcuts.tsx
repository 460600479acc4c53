import { useEffect } from "preact/hooks";
import { href } from "../data/router.ts";
import { Dialog, dialog, openDialog } from "./dialog.tsx";
import { Facts } from "./layout.tsx";

export interface Destination {
  section: string;
  title: string;
}

const keyOf = ({ title }: Destination): string => title.charAt(0).toLowerCase();

export function showShortcuts(destinations: Destination[]): void {
  const shortcuts = [
    ...destinations.map((destination) => [destination.title, `g ${keyOf(destination)}`]),
    ["Search", "/"],
    ["Next row", "↓"],
    ["Previous row", "↑"],
    ["This list", "?"],
  ];
  const facts = shortcuts.map(([name, keys]) => [name, keys?.split(" ").map((key) => <kbd key={key}>{key}</kbd>)]);
  openDialog(
    <Dialog title="Keyboard shortcuts">
      <Facts facts={Object.fromEntries(facts)} />
    </Dialog>,
  );
}

export function useShortcuts(destinations: Destination[]): void {
  useEffect(() => {
    let previous = "";
    function onKeyDown(event: KeyboardEvent): void {
      const { key, target, ctrlKey, metaKey, altKey } = event;
      const typing = (target as HTMLElement).closest("input, select, textarea");
      if (typing || dialog.value || ctrlKey || metaKey || altKey) return;
      const destination = previous === "g" && destinations.find((destination) => keyOf(destination) === key);
      previous = key;
      if (destination) location.hash = href(destination.section);
      else if (key === "/") document.querySelector<HTMLElement>("input[name=q]")?.focus();
      else if (key === "?") showShortcuts(destinations);
      else return;
      event.preventDefault();
    }
    addEventListener("keydown", onKeyDown);
    return () => removeEventListener("keydown", onKeyDown);
  }, [destinations.length]);
}
