import { execFileSync } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import test from "ava";
import type { LaunchOptions } from "puppeteer-core";
import { newMachine } from "../../support/agent.ts";
import { tempDir, until } from "../../support/process.ts";
import { newToken } from "../../support/raw-client.ts";
import { fileWith } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { chromiumOptions, installed, PATIENT, TIMEOUT_MS } from "../support.ts";

const puppeteer = createRequire(import.meta.url)("puppeteer-core");
const server = await sharedServer(test, { args: PATIENT });
const origin = `https://127.0.0.1:${server.httpPort}`;

/** Adds the fleet's CA to the certificate database in a folder, as a browser's settings do. */
function trustFleet(folder: string): void {
  const certutil = installed("certutil");
  mkdirSync(folder, { recursive: true });
  execFileSync(certutil, ["-N", "-d", `sql:${folder}`, "--empty-password"]);
  execFileSync(certutil, ["-A", "-d", `sql:${folder}`, "-n", "muster", "-t", "C,,", "-a"], { input: server.ca });
}

/** How to start each browser so that it trusts the fleet, and saves downloads in its home folder. */
const browsers: Record<string, (home: string) => LaunchOptions> = {
  Chromium(home) {
    trustFleet(join(home, ".pki/nssdb"));
    const { executablePath, args } = chromiumOptions();
    return {
      executablePath,
      args: [...args, "--no-sandbox"],
      downloadBehavior: { policy: "allow", downloadPath: home },
    };
  },
  Firefox(home) {
    const userDataDir = join(home, "profile");
    trustFleet(userDataDir);
    const extraPrefsFirefox = {
      "browser.download.folderList": 2,
      "browser.download.dir": home,
      // So that it can reach only the test's server.
      "network.dns.disabled": true,
      "dom.ipc.processPrelaunch.enabled": false,
      "ui.prefersReducedMotion": 1,
    };
    return { browser: "firefox", executablePath: installed("firefox-esr", "firefox"), userDataDir, extraPrefsFirefox };
  },
};

for (const [name, optionsFor] of Object.entries(browsers)) {
  test.serial(`${name} signs in over HTTPS, finds a board, runs a task on it and uses its console`, async (t) => {
    const home = tempDir();
    const token = await newToken(server, { labels: { browser: name } });
    const [browser] = await Promise.all([
      puppeteer.launch({
        ...optionsFor(home),
        env: { ...process.env, HOME: home },
        timeout: 2 * TIMEOUT_MS,
        defaultViewport: { width: 1280, height: 900 },
      }),
      newMachine(t).start("--simulated", "--join", token.join).online(),
    ]);
    t.teardown(() => browser.close());
    const [page] = await browser.pages();
    page.setDefaultTimeout(TIMEOUT_MS);
    const faults = [];
    page.on("pageerror", (error) => faults.push(`${error}`));
    const textOf = (selector) => page.evaluate((wanted) => document.querySelector(wanted)?.textContent ?? "", selector);
    const shows = (selector, text) => until(async () => (await textOf(selector)).includes(text), text, TIMEOUT_MS);
    const click = (text) => page.locator(`::-p-xpath(//button[starts-with(normalize-space(), "${text}")])`).click();

    await page.goto(`${origin}/#/devices?selector=browser%3D${name}`);
    await shows("h1", "Sign in");
    await page.evaluate(() =>
      addEventListener("securitypolicyviolation", (event) => reportError(new Error(event.violatedDirective))),
    );
    await page.evaluate((link) => location.assign(link), (await server.admin.request("dashboard/link", {})).path);
    await shows(".connection", "Live");
    await page.locator("input[name=q]").fill("sim-1");
    await shows(".count [aria-busy=false]", "1 of ");
    await page.locator(".row-link").click();
    await shows("[aria-label=Timeline]", "Enroll");
    const devicePage = await page.evaluate(() => location.hash);

    const firmware = randomBytes(300_000);
    await click("Run a task");
    await click("flash-and-test");
    await (await page.waitForSelector("dialog input[type=file]")).uploadFile(fileWith(firmware, "app.bin"));
    await shows("dialog", "can run this");
    await page.locator("dialog button[type=submit]").click();
    await shows("[role=log]", "passed");
    await click("report.json");
    const report = join(home, "report.json");
    await until(() => existsSync(report) && readFileSync(report).length > 0);
    t.is(JSON.parse(readFileSync(report, "utf8")).firmware, createHash("sha256").update(firmware).digest("hex"));

    await page.evaluate((address) => location.assign(address), devicePage);
    await click("Reserve");
    await shows(".xterm-rows", "ready");
    await page.locator(".xterm").click();
    await page.keyboard.type("hello");
    await shows(".xterm-rows", "hello");
    t.deepEqual(faults, []);
  });
}
