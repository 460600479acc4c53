import type { VNode } from "preact";

const paths = {
  mark: "M6.5 16.5v-9l5.5 6 5.5-6v9",
  fleet: "M4 4h6v7H4zM14 4h6v4h-6zM14 12h6v8h-6zM4 15h6v5H4z",
  host: "M4 4.5h16v6H4zM4 13.5h16v6H4zM7.5 7.5h.01M7.5 16.5h.01",
  device: "M7 7h10v10H7zM10 3.5V7M14 3.5V7M10 17v3.5M14 17v3.5M3.5 10H7M3.5 14H7M17 10h3.5M17 14h3.5",
  task: "M3.5 5h17v14h-17zM7.5 9.5l3 2.5-3 2.5M13 15h3.5",
  audit: "M6 3.5h12v17H6zM9.5 8h5M9.5 12h5M9.5 16h2.5",
  chart: "M4 4v16h16M8.5 16v-4M13 16V7.5M17.5 16v-6",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0 6.5 6.5 0 1 0-13 0M15.5 15.5 20 20",
  label: "M4 4h7.5l8.5 8.5-7.5 7.5L4 11.5zM8.5 8.5h.01",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6 6 18",
  check: "M5 12.5l4.5 4.5L19 7.5",
  alert: "M12 4 2.8 19.5h18.4zM12 10v4M12 16.8h.01",
  arrow: "M5 12h14M13.5 6.5 19 12l-5.5 5.5",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
  play: "M7.5 5v14l11-7z",
  theme: "M20 14A8.2 8.2 0 1 1 10 4a6.6 6.6 0 0 0 10 10",
  keyboard: "M3 6.5h18v11H3zM7 10.5h.01M10.3 10.5h.01M13.7 10.5h.01M17 10.5h.01M8.5 14h7",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
};

export type IconName = keyof typeof paths;

export function Icon({ name }: { name: IconName }): VNode {
  return (
    <svg class={`icon icon-${name}`} viewBox="0 0 24 24" aria-hidden="true">
      <path d={paths[name]} />
    </svg>
  );
}
