import test from "ava";
import { tunnelIfProxied } from "../../../client/transport/proxy.ts";
import { never } from "../../../system/async.ts";
import { freePort } from "../../support/process.ts";

/** Nothing listens here, so a URL that is not exempt fails at the proxy, and is never dialled itself. */
const PROXY = `127.0.0.1:${await freePort()}`;

function tunnel(url: string, noProxy = "", setting = PROXY) {
  Object.assign(process.env, { https_proxy: setting, no_proxy: noProxy, NO_PROXY: "" });
  return tunnelIfProxied(setting, url, never());
}

test.serial("NO_PROXY takes names, parent domains, ports, addresses and subnets", async (t) => {
  for (const [address, exempting, other] of [
    ["lab.corp.example:8883", "a.example, corp.example", "orp.example"],
    ["lab.corp.example:8883", ".corp.example", "x.lab.corp.example"],
    ["lab.corp.example:8883", "LAB.corp.example:8883", "lab.corp.example:443"],
    ["10.1.2.3:8883", "10.0.0.0/8", "10.2.0.0/16,2.3,10.0.0.0/99"],
    ["[fd00::1]:8883", "fd00::1", "fe80::/10"],
    ["lab:8883", "*", ""],
  ]) {
    t.is(await tunnel(`mqtts://${address}`, exempting), undefined, exempting);
    t.like(await t.throwsAsync(tunnel(`mqtts://${address}`, other)), { hop: "proxy" }, other);
  }
});

test.serial("a server on loopback is not sought through a proxy on another machine", async (t) => {
  // A label this long is refused before any resolver is asked.
  t.is(await tunnel("mqtts://127.0.0.1:8883", "", `http://${"x".repeat(70)}.invalid:3128`), undefined);
});

test.serial("an unusable HTTPS_PROXY is named, and never quoted", async (t) => {
  for (const setting of [`socks5://ann:hush@${PROXY}`, `http://ann:hush/hush@${PROXY}`]) {
    const { message } = await t.throwsAsync(tunnel("mqtts://lab:8883", "", setting));
    t.regex(message, /HTTPS_PROXY is not the URL of an HTTP proxy/);
    t.notRegex(message, /hush/);
  }
});
