import test from "ava";
import { ServerList } from "../../../client/transport/server-list.ts";

const url = (name) => `mqtts://${name}:8883`;
const servers = (...names) => names.map((name) => ({ urls: [url(name)], http_port: 8443 }));

test("a rolling restart changes nothing that has to be saved", (t) => {
  const list = new ServerList([url("a")]);
  t.true(list.learn(servers("a", "b", "c")));
  for (const live of ["bc", "cab", "ac", "a", "bca"]) t.false(list.learn(servers(...live)));
  t.deepEqual(list.inOrder().toSorted(), ["a", "b", "c"].map(url));
});

test("servers that come and go for ever leave a short list, with the live ones first and the given one kept", (t) => {
  const list = new ServerList([url("given")]);
  for (let index = 0; index < 100; index++) list.learn(servers(`s${index}`));
  t.is(list.learnt.length, 9);
  t.is(list.learnt[0], url("s99"));
  t.true(list.inOrder().includes(url("given")));
});

test("hosts spread over the live servers, but one that was given a tunnel tries that first", (t) => {
  const firstChoices = (given) => {
    const list = new ServerList([url(given)], { learnt: [url("gone")], spread: true });
    list.learn(servers("a", "b", "c"));
    return [...new Set(Array.from({ length: 200 }, () => list.inOrder()[0]))].sort();
  };
  t.deepEqual(firstChoices("a"), ["a", "b", "c"].map(url));
  t.deepEqual(firstChoices("tunnel"), [url("tunnel")]);
});

test("a client of WebSockets learns WebSockets, and nobody learns what is not an address", (t) => {
  const list = new ServerList(["wss://proxy:443/mqtt"]);
  list.learn([...servers("a"), { urls: ["http://b", "mqtts://["], http_port: 1 }]);
  t.deepEqual(list.inOrder(), ["wss://proxy:443/mqtt", "wss://a:8443/mqtt"]);
});

test("a connection that stays behind still prefers the server that another has moved to", (t) => {
  const [first, second] = ["mqtts://first:8883", "mqtts://second:8883"];
  const listing = (...urls) => urls.map((url) => ({ urls: [url], http_port: 8443 }));
  const servers = new ServerList([first]);
  servers.learn(listing(first, second), first);
  servers.learn(listing(second), second);
  t.deepEqual([servers.besides(first), servers.besides(second)], [[second], [first]]);
});
