import type { VNode } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Key } from "../schemas/entities/access.ts";
import type { FleetStatus } from "../schemas/entities/monitoring.ts";
import { call, serverReachable, session } from "./data/api.ts";
import { follow, refreshAll } from "./data/feed.ts";
import { useLive } from "./data/live.ts";
import { useOwnReservations } from "./data/reservations.ts";
import { href, restoreScroll, route } from "./data/router.ts";
import { hasRole, self, signingIn, signOut } from "./data/session.ts";
import { dismiss, toasts } from "./data/toasts.ts";
import { Inspected } from "./entity/page.tsx";
import { AuditPage } from "./pages/audit.tsx";
import { DevicePage } from "./pages/device.tsx";
import { FleetPage } from "./pages/fleet.tsx";
import { HostPage } from "./pages/host.tsx";
import { DevicesPage, HostsPage } from "./pages/inventory.tsx";
import { SignInPage } from "./pages/sign-in.tsx";
import { StatsPage } from "./pages/stats.tsx";
import { TaskPage } from "./pages/task.tsx";
import { TasksPage } from "./pages/tasks.tsx";
import { dialog } from "./ui/dialog.tsx";
import { formatNumber } from "./ui/format.ts";
import { Icon, type IconName } from "./ui/icons.tsx";
import { Empty, Failure, Loading } from "./ui/layout.tsx";
import { type Destination, showShortcuts, useShortcuts } from "./ui/shortcuts.tsx";
import { Prose } from "./ui/text.tsx";
import { switchTheme } from "./ui/theme.ts";

const sections: (Destination & { icon: IconName })[] = [
  { section: "", title: "Fleet", icon: "fleet" },
  { section: "hosts", title: "Hosts", icon: "host" },
  { section: "devices", title: "Devices", icon: "device" },
  { section: "tasks", title: "Tasks", icon: "task" },
  { section: "stats", title: "Statistics", icon: "chart" },
  { section: "audit", title: "Audit log", icon: "audit" },
];

function Page({ status }: { status: FleetStatus | undefined }): VNode {
  const { section, id } = route.value;
  if (section === "") return <FleetPage status={status} />;
  if (section === "hosts") return id ? <Inspected kind="host" id={id} page={HostPage} /> : <HostsPage />;
  if (section === "devices") return id ? <Inspected kind="device" id={id} page={DevicePage} /> : <DevicesPage />;
  if (section === "tasks") return id ? <Inspected kind="task" id={id} page={TaskPage} /> : <TasksPage />;
  if (section === "stats") return <StatsPage />;
  if (section !== "audit") return <Empty icon="search" title="No such page" text="Check the address." />;
  return hasRole("admin") ? (
    <AuditPage />
  ) : (
    <Empty icon="audit" title="For admins" text="The audit log needs an admin's key." />
  );
}

/** Whether changes are arriving. A disconnect also reloads every page's data, which detects a revoked key. */
function useConnection(): "connecting" | "live" | "reconnecting" {
  const [state, setState] = useState<ReturnType<typeof useConnection>>("connecting");
  useEffect(() => {
    function become(next: typeof state): void {
      setState(next);
      refreshAll();
    }
    return follow([], { opened: () => become("live"), closed: () => become("reconnecting") });
  }, []);
  return serverReachable.value ? state : "reconnecting";
}

function Tool({ name, icon, onClick }: { name: string; icon: IconName; onClick(): unknown }): VNode {
  return (
    <button type="button" class="plain" aria-label={name} title={name} onClick={onClick}>
      <Icon name={icon} />
    </button>
  );
}

function Identity({ name, role, pools }: Key): VNode {
  const scope = pools ? `${role} in ${pools.join(", ")}` : role;
  return (
    <span class="identity" title={`Signed in as ${name}, ${scope}`}>
      <bdi>{name}</bdi>
      {scope !== name && <span class="badge quiet">{scope}</span>}
    </span>
  );
}

function Shell(): VNode {
  // No page waits for the status, which counts the whole fleet.
  const { error: keyError } = useLive(async () => {
    const asking = session.peek();
    const key = self.value ?? (await call("keys/self", {}));
    if (session.peek() === asking) self.value = key;
  }, "");
  useOwnReservations(self.value?.key_id);
  const { value: status, error = keyError } = useLive(() => call("fleet/status", {}), "");
  const connection = useConnection();
  const destinations = sections.filter(({ section }) => section !== "audit" || hasRole("admin"));
  useShortcuts(destinations);
  const { section: current, id } = route.value;
  const main = useRef<HTMLElement>(null);
  const arrived = useRef(false);
  useLayoutEffect(() => {
    if (arrived.current) main.current?.focus({ preventScroll: true });
    arrived.current = true;
    restoreScroll();
    refreshAll();
  }, [current, id]);
  const concerns = status?.attention.reduce((sum, { count }) => sum + count, 0) ?? 0;

  return (
    <>
      <button type="button" class="skip" onClick={() => main.current?.focus()}>
        Skip to the content
      </button>
      <header class="top">
        <div>
          <a class="brand" href={href("")}>
            <Icon name="mark" />
            Muster
          </a>
          <nav aria-label="Sections">
            {destinations.map(({ section, title, icon }) => (
              <a key={section} href={href(section)} aria-current={section === current ? "page" : undefined}>
                <Icon name={icon} />
                {title}
                {section === "" && concerns > 0 && (
                  <span class="badge warn" title="Need attention">
                    {formatNumber(concerns)}
                  </span>
                )}
              </a>
            ))}
          </nav>
          <div class="tools">
            <span class="status connection">
              <span class={connection === "live" ? "dot good" : "dot warn"} />
              {connection === "live" ? "Live" : "Connecting"}
            </span>
            {self.value && <Identity {...self.value} />}
            <Tool name="Keyboard shortcuts" icon="keyboard" onClick={() => showShortcuts(destinations)} />
            <Tool name="Switch theme" icon="theme" onClick={switchTheme} />
            <Tool name="Sign out" icon="leave" onClick={signOut} />
          </div>
        </div>
      </header>
      {connection === "reconnecting" && (
        <p class="outage warn" role="alert">
          <span class="spinner" />
          Reconnecting to the server. What you see may be out of date.
        </p>
      )}
      <main ref={main} tabIndex={-1}>
        <Failure error={error} />
        {self.value ? <Page key={`${current}/${id}`} status={status} /> : <Loading />}
      </main>
      {dialog.value}
    </>
  );
}

function Toasts(): VNode {
  return (
    <div class="notices" aria-live="polite">
      {toasts.value.map((toast) => (
        <div key={toast} class={toast.tone}>
          <Icon name={toast.tone === "good" ? "check" : "alert"} />
          <p>
            <Prose text={toast.text} names={toast.names} />
          </p>
          <Tool name="Dismiss" icon="close" onClick={() => dismiss(toast)} />
        </div>
      ))}
    </div>
  );
}

session.subscribe(() => {
  self.value = undefined;
  dialog.value = undefined;
});

export function App(): VNode {
  if (signingIn.value) return <Loading />;
  return (
    <>
      {session.value ? <Shell key={session.value.key_id} /> : <SignInPage />}
      <Toasts />
    </>
  );
}
