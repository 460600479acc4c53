import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { Labels } from "../../schemas/fields.ts";
import { refreshAll } from "../data/feed.ts";
import { hasRole } from "../data/session.ts";
import { parseLabels } from "../dialogs/labels.ts";
import { Action } from "../ui/action.tsx";
import { Icon } from "../ui/icons.tsx";
import { Failure, Panel } from "../ui/layout.tsx";
import { Label } from "../ui/text.tsx";

interface Props {
  labels: Labels;
  section: string;
  /** Those that an operator has set. The rest come from the host or its token, and can only be overridden. */
  removable?: string[];
  /** How an admin changes them, if they can be changed. */
  change?(change: { set?: Labels; remove?: string[] }): Promise<unknown>;
}

export function LabelsPanel({ labels, section, removable, change }: Props): VNode {
  const edit = hasRole("admin") ? change : undefined;
  const [error, setError] = useState<unknown>();
  async function add(form: HTMLFormElement): Promise<void> {
    setError(undefined);
    await edit?.({ set: parseLabels(new FormData(form).get("labels")) });
    form.reset();
    refreshAll();
  }
  return (
    <Panel title="Labels">
      <div class="labels">
        {Object.entries(labels).map(([name, value]) => (
          <span key={name} class="removable">
            <Label name={name} value={value} section={section} />
            {edit && (removable?.includes(name) ?? true) && (
              <Action class="plain" label={`Remove the label ${name}`} run={() => edit({ remove: [name] })}>
                <Icon name="close" />
              </Action>
            )}
          </span>
        ))}
        {Object.keys(labels).length === 0 && <span class="faint">None yet.</span>}
        {edit && (
          <form
            onSubmit={(event) => {
              event.preventDefault();
              add(event.currentTarget).catch(setError);
            }}
          >
            <input
              name="labels"
              class="mono"
              aria-label="New label"
              placeholder="key=value"
              autocomplete="off"
              required
            />
            <button type="submit">Add</button>
          </form>
        )}
      </div>
      <Failure error={error} />
    </Panel>
  );
}
