import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";
import { connect } from "../../client/index.ts";
import { until } from "../support/process.ts";
import { sharedServer } from "../support/shared-server.ts";

const QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
export const TIMEOUT_MS = 60_000;
/** Hosts that a test plays itself stay online without heartbeats. */
export const PATIENT = ["--heartbeat-seconds", "300"];

/** The first of these programs that is on PATH. */
export function installed(...names: string[]): string {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const program = names.flatMap((name) => folders.map((folder) => join(folder, name))).find((path) => existsSync(path));
  if (!program) throw new Error(`The browser tests need ${names[0]} on PATH: apt-get install ${names[0]}`);
  return program;
}

/** The headless shell is Chromium without its own windows and services, and takes far less CPU. */
export function chromiumOptions() {
  const executablePath = installed("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome");
  return { executablePath, args: QUIET };
}

export const launchChromium = () => chromium.launch(chromiumOptions());

/** Ways to visit one server's dashboard. */
export function dashboardOf(browser, server) {
  const origin = `http://127.0.0.1:${server.httpPort}`;

  /** A new browser profile. The test fails if a page throws, breaks its policy, or asks another server for anything. */
  async function newPage(t, options = {}) {
    const context = await browser.newContext({
      viewport: { width: 1280, height: 900 },
      reducedMotion: "reduce",
      ...options,
    });
    context.setDefaultTimeout(TIMEOUT_MS);
    const faults = [];
    context.on("weberror", (fault) => faults.push(fault.error().stack));
    context.on("console", (line) => /Content.Security.Policy|Trusted/i.test(line.text()) && faults.push(line.text()));
    context.on("request", (request) => new URL(request.url()).origin === origin || faults.push(request.url()));
    t.teardown(async () => {
      await context.close();
      if (faults.length > 0) throw new Error(`The page misbehaved:\n${faults.join("\n")}`);
    });
    return context.newPage();
  }

  const link = async (as = server.admin) => origin + (await as.request("dashboard/link", {})).path;

  return {
    origin,
    newPage,
    link,
    /** Signs in, and goes to an address such as `hosts?state=pending`. */
    async open(t, address = "", { as = server.admin, ...options } = {}) {
      const page = await newPage(t, options);
      await page.goto(await link(as));
      await page.getByRole("heading", { name: "Fleet" }).waitFor();
      if (address) await page.goto(`${origin}/#/${address}`);
      return page;
    },
    /** A client with a new key. */
    async newKey(t, terms) {
      const { key, profile } = await server.admin.request("keys/create", terms);
      const client = await connect(profile);
      t.teardown(() => client.close());
      return { client, keyId: key.key_id };
    },
  };
}

/** One server and one browser for a whole test file. */
export async function sharedDashboard(test) {
  const [server, browser] = await Promise.all([sharedServer(test, { args: PATIENT }), launchChromium()]);
  test.after.always(() => browser.close());
  return { server, browser, dashboard: dashboardOf(browser, server) };
}

export const button = (scope, name) => scope.getByRole("button", { name, exact: true });
export const panel = (page, name) => page.getByRole("region", { name, exact: true });
/** Waits until something in the scope shows this text. */
export const shows = (scope, text) => scope.getByText(text).first().waitFor();
export const rowNames = (page) => page.locator(".row-link").allTextContents();
export const currentStates = (page) => page.locator(".state.current").allTextContents();
export const rowsBecome = (page, names) =>
  until(async () => `${await rowNames(page)}` === `${names}`, `the rows ${names}`);
