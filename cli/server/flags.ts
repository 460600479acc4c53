export interface ServerFlags {
  dataDir: string;
  listen: string;
  port: number;
  httpPort: number;
  advertise?: string[];
  mongodbUri?: string;
  registration: "approve" | "open" | "closed";
  heartbeatSeconds: number;
  tokensFile?: string;
  tokensTtl?: number;
  keepFiles?: number;
  keepTasks?: number;
  httpsCert?: string;
  httpsKey?: string;
}

export interface UpFlags extends ServerFlags {
  config?: string;
  simulated?: boolean;
}
