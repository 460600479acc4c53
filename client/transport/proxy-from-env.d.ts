declare module "proxy-from-env" {
  /** The proxy that the environment names for this URL, or "" if there is none or NO_PROXY exempts it. */
  export function getProxyForUrl(url: string): string;
}
