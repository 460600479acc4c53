import { Counter, Histogram, Registry } from "prom-client";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { ConnectionRefused } from "../../schemas/errors.ts";
import type { Gateway } from "../../schemas/protocol/gateway.ts";
import type { Scope } from "../../schemas/protocol/topics.ts";
import { codeOf } from "../requests/error-handler.ts";
import { isLongPoll, type Routes } from "../requests/routes.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";

const REQUEST_SECONDS = [0.002, 0.01, 0.05, 0.25, 1, 5];

/** Counts what the server does. Every label comes from a fixed list, so a larger fleet makes no more series. */
export class RequestMetrics {
  readonly registry = new Registry();
  /** A request adds one to a plain number. Labels are looked up only when Prometheus asks. */
  readonly #tallies: { labels: { scope: Scope; operation: string }; count: number }[] = [];
  readonly #requests: Counter = new Counter({
    name: "muster_requests_total",
    help: "Well-formed requests from hosts and controllers.",
    labelNames: ["scope", "operation"],
    registers: [this.registry],
    collect: () => {
      this.#requests.reset();
      for (const { labels, count } of this.#tallies) this.#requests.inc(labels, count);
    },
  });
  readonly #failures = new Counter({
    name: "muster_request_failures_total",
    help: "Those of them that were answered with an error.",
    labelNames: ["scope", "operation", "code"],
    registers: [this.registry],
  });
  readonly #durations = new Histogram({
    name: "muster_request_duration_seconds",
    help: "The time to answer, for requests that needed the database and did not ask to wait.",
    labelNames: ["scope", "operation"],
    buckets: REQUEST_SECONDS,
    registers: [this.registry],
  });
  readonly #logins = new Counter({
    name: "muster_connections_total",
    help: "MQTT logins, accepted or refused.",
    labelNames: ["scope", "outcome"],
    registers: [this.registry],
  });
  readonly #endedTasks = new Counter({
    name: "muster_tasks_ended_total",
    help: "Tasks that have ended, with the cause of those that did not succeed.",
    labelNames: ["state", "cause"],
    registers: [this.registry],
  });

  constructor(tasks: OpenTasks) {
    tasks.onChange(({ state, cause }, before) => {
      if (before && !isFinal(before.state) && isFinal(state)) this.#endedTasks.inc({ state, cause: cause ?? "none" });
    });
  }

  meterRoutes<Caller>(scope: Scope, routes: Routes<Caller>): Routes<Caller> {
    for (const [operation, route] of routes) {
      const { handle } = route;
      const labels = { scope, operation };
      const tally = { labels, count: 0 };
      const failed = (error: unknown): void => this.#failures.inc({ ...labels, code: codeOf(error) });
      this.#tallies.push(tally);
      route.handle = (request, caller) => {
        tally.count++;
        try {
          const outcome = handle(request, caller);
          if (!(outcome instanceof Promise)) return outcome;
          const start = performance.now();
          const timed = (): void => this.#durations.observe(labels, (performance.now() - start) / 1000);
          outcome.then(isLongPoll(request) ? undefined : timed, failed);
          return outcome;
        } catch (error) {
          failed(error);
          throw error;
        }
      };
    }
    return routes;
  }

  meterGateway(gateway: Gateway): Gateway {
    return {
      open: (principal, connection) => {
        const count = (outcome: string): void => this.#logins.inc({ scope: principal.kind, outcome });
        const session = gateway.open(principal, connection);
        session.then(
          () => count("accepted"),
          (error: unknown) => count(error instanceof ConnectionRefused ? error.reason : codeOf(error)),
        );
        return session;
      },
    };
  }
}
