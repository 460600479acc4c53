import type { VNode } from "preact";
import { useLayoutEffect } from "preact/hooks";
import { signedOutBecause } from "../data/api.ts";
import { route } from "../data/router.ts";
import { rememberAddress } from "../data/session.ts";
import { Icon } from "../ui/icons.tsx";
import { Failure, useTitle } from "../ui/layout.tsx";
import { Command } from "../ui/text.tsx";

export function SignInPage(): VNode {
  useTitle("Sign in");
  useLayoutEffect(rememberAddress, [route.value]);
  return (
    <main class="sign-in">
      <Icon name="mark" />
      <h1>Sign in to Muster</h1>
      <Failure error={signedOutBecause.value} />
      <p>Run this wherever you have a key. It opens a link that signs you in once, with that key's role.</p>
      <Command text="muster dashboard" />
      {route.value.section && <p class="detail">The link then brings you back to this address.</p>}
    </main>
  );
}
