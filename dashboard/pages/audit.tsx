import type { VNode } from "preact";
import type { AuditEntry } from "../../schemas/entities/access.ts";
import { limits } from "../../schemas/limits.ts";
import { call } from "../data/api.ts";
import { useList } from "../data/list.ts";
import { useLive } from "../data/live.ts";
import { Choice, Scope, SearchField } from "../ui/filters.tsx";
import { formatTime } from "../ui/format.ts";
import { Empty, PageHeading } from "../ui/layout.tsx";
import { countNewest, PagedList } from "../ui/list.tsx";
import { Badge } from "../ui/states.tsx";
import { type Column, Table } from "../ui/table.tsx";
import { type Names, Ref } from "../ui/text.tsx";

const KINDS: Names = { h: "host", d: "device", t: "task", k: "key", tk: "token" };

function describe(details: AuditEntry["details"], names: Names): string {
  const text = (value: unknown): string =>
    typeof value !== "string" ? JSON.stringify(value) : Object.hasOwn(names, value) ? (names[value] as string) : value;
  return Object.entries(details)
    .filter(([, value]) => value !== null && value !== "")
    .map(([name, value]) => `${name}: ${text(value)}`)
    .join(", ");
}

function columnsWith(names: Names): Column<AuditEntry>[] {
  return [
    {
      title: "Operation",
      cell: ({ operation, details }) => (
        <>
          <strong>{operation}</strong>
          <div class="detail" title={describe(details, names)}>
            {describe(details, names)}
          </div>
        </>
      ),
    },
    {
      title: "Target",
      width: "19%",
      cell: ({ target }) =>
        target && (
          <>
            <Ref id={target} names={names} />
            <div class="detail">{KINDS[target.split("_")[0] as string]}</div>
          </>
        ),
    },
    {
      title: "By",
      width: "15%",
      cell: ({ by, address }) => (
        <>
          <Ref id={by} names={names} />
          <div class="detail mono">{address}</div>
        </>
      ),
    },
    {
      title: "Outcome",
      width: "13%",
      cell: ({ outcome }) => (
        <Badge
          state={outcome === "ok" ? "done" : outcome.replaceAll("_", " ")}
          tone={outcome === "ok" ? "good" : "bad"}
        />
      ),
    },
    { title: "Time", width: "18%", cell: ({ at }) => <time dateTime={at}>{formatTime(at)}</time> },
  ];
}

export function AuditPage(): VNode {
  const list = useList((paging, { key: by, target }) => call("audit/list", { ...paging, by, target }));
  const keys = useLive(() => call("keys/list", { limit: limits.pageItems }), "").value?.items ?? [];
  const names = list.value?.names ?? {};
  return (
    <>
      <PageHeading title="Audit log" summary="What each key has done, newest first." />
      <PagedList
        list={list}
        newestFirst
        filters={
          <search class="filters">
            <SearchField hint="Search by operation, target, key or details" />
            <Choice name="key" any="Any key" choices={Object.fromEntries(keys.map((key) => [key.key_id, key.name]))} />
          </search>
        }
        count={countNewest("entry", "entries")}
        scopes={<Scope name="target" names={names} />}
        table={({ items }) => (
          <Table name="audit log" rows={items} columns={columnsWith(names)} idOf={({ audit_id }) => audit_id} wraps />
        )}
        empty={<Empty icon="audit" title="No entries yet" text="Each change that a key makes is listed here." />}
      />
    </>
  );
}
