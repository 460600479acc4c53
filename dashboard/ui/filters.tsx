import type { ComponentChildren, TargetedKeyboardEvent, VNode } from "preact";
import { limits } from "../../schemas/limits.ts";
import { parseSelector, type Selector } from "../../schemas/selector.ts";
import { href, route, setQuery } from "../data/router.ts";
import { capitalize } from "./format.ts";
import { Icon, type IconName } from "./icons.tsx";
import { Empty } from "./layout.tsx";
import { type Names, Ref } from "./text.tsx";

/** The address's selector, or what is wrong with it. */
export function readSelector(text = ""): { selector?: Selector; error?: unknown } {
  try {
    return { selector: parseSelector(text) };
  } catch (error) {
    return { error };
  }
}

function leaveField(event: TargetedKeyboardEvent<HTMLInputElement>): void {
  if (event.key !== "ArrowDown" && event.key !== "Enter") return;
  event.preventDefault();
  document.querySelector<HTMLElement>("tbody a")?.focus();
}

function TextFilter({ name, label, icon, hint }: { name: string; label: string; icon: IconName; hint: string }): VNode {
  return (
    <label class={`filter filter-${name}`}>
      <Icon name={icon} />
      <input
        type="search"
        name={name}
        aria-label={label}
        placeholder={hint}
        autocomplete="off"
        spellcheck={false}
        maxLength={name === "q" ? limits.searchLength : limits.selectorLength}
        value={route.value.query[name] ?? ""}
        onInput={({ currentTarget }) => setQuery({ [name]: currentTarget.value })}
        onKeyDown={leaveField}
      />
    </label>
  );
}

export function SearchField({ hint }: { hint: string }): VNode {
  return <TextFilter name="q" label="Search" icon="search" hint={hint} />;
}

export function Choice({ name, any, choices }: { name: string; any: string; choices: Names }): VNode {
  return (
    <select
      aria-label={capitalize(name)}
      value={route.value.query[name] ?? ""}
      onChange={({ currentTarget }) => setQuery({ [name]: currentTarget.value })}
    >
      <option value="">{any}</option>
      {Object.entries(choices).map(([value, text]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
}

/** A filter on one id, which a link from another page has put in the address. */
export function Scope({ name, names }: { name: string; names?: Names | undefined }): VNode | null {
  const id = route.value.query[name];
  if (!id) return null;
  return (
    <span class="scope">
      {capitalize(name)} <Ref id={id} names={names} />
      <button type="button" class="plain" aria-label={`Any ${name}`} onClick={() => setQuery({ [name]: undefined })}>
        <Icon name="close" />
      </button>
    </span>
  );
}

export function Filters({
  hint,
  states,
  children,
}: {
  hint: string;
  states: string[];
  children?: ComponentChildren;
}): VNode {
  const choices = Object.fromEntries(states.map((state) => [state, capitalize(state)]));
  return (
    <search class="filters">
      <SearchField hint={hint} />
      <TextFilter name="selector" label="Selector" icon="label" hint="Selector, such as pool=ci, site!=oslo" />
      <Choice name="state" any="Any state" choices={choices} />
      {children}
    </search>
  );
}

export function NoMatch(): VNode {
  return (
    <Empty icon="search" title="Nothing matches" text="Try fewer words, or fewer filters.">
      <a class="button" href={href(route.value.section)}>
        Clear filters
      </a>
    </Empty>
  );
}
