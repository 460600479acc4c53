import { MongoClient } from "mongodb";
import { settings } from "../harness/steps.js";

/** As durable as Muster's own connection. The pool is the driver's default of 100, so that writes share flushes. */
export const db = new MongoClient(settings.uri, { writeConcern: { w: 1, journal: true } }).db();
