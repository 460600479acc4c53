import { href, pageOf } from "../data/router.ts";
import { capitalize } from "./format.ts";

/** The button that does what a command does, and the section whose pages have it. */
const BUTTONS: Record<string, [section: string, button?: string]> = {
  "hosts approve": ["hosts"],
  "hosts resume": ["hosts"],
  "devices release": ["devices"],
  "devices restore": ["devices"],
  "devices retire": ["devices"],
  "power on": ["devices", "Power on"],
  "tasks cancel": ["tasks", "Cancel task"],
  "reservations release --take-back": ["devices", "Take back"],
};

/**
 * The server's advice names commands, for every client alike. This gives the place in the dashboard that does the
 * same, if there is one.
 */
export function placeOfCommand(command: string): { text: string; href: string } | undefined {
  const [, words = "", id] = /^muster (.*?)(?: ([hdt]_\w+))?$/.exec(command) ?? [];
  const [noun = "", verb = "", ...flags] = words.split(" ");
  const pageIn = (section: string): string => (id && pageOf(id)) || href(section);
  if (["hosts", "devices", "tasks"].includes(noun)) {
    if (verb === "show") return { text: `the ${noun.slice(0, -1)}'s page`, href: pageIn(noun) };
    const state = flags[0] === "--state" ? flags[1] : undefined;
    const device = flags[0] === "--device" ? id : undefined;
    if (verb === "list")
      return { text: device ? "its tasks" : `the list of ${noun}`, href: href(noun, { state, device }) };
  }
  if (words === "reservations list") return { text: "the list of reservations", href: href("tasks", { q: "reserve" }) };
  // With no task named, the advice is about cancelling many at once, which no page does.
  if (!Object.hasOwn(BUTTONS, words) || (noun === "tasks" && !id)) return undefined;
  const [section, button = capitalize(verb)] = BUTTONS[words] as [string, string?];
  return { text: `“${button}” on the ${section.slice(0, -1)}'s page`, href: pageIn(section) };
}
