export interface MongodSettings {
  /** The caller holds this folder's lock. MongoDB's files go in `mongodb` inside it. */
  dataDir: string;
  /** Where the program is kept, if it has to be installed. */
  cacheDir: string;
  /** Shows the user a line of progress. */
  report(line: string): void;
  /** Gives up a start that is under way, which then rejects. It has no effect on a mongod that has started. */
  signal?: AbortSignal;
}

/** The advice that ends every error about the private mongod. */
export const USE_ANOTHER = "point the server at a MongoDB 8 of your own with --mongodb-uri";
