// Signing in, by a key or at the operator's OIDC issuer.

import type { VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { messageOf, send } from "../api/client";
import { useGet } from "../api/live";
import { finish, isBack, leaveFor } from "../api/oidc";
import { signIn } from "../api/session";
import { Field } from "../ui/fields";
import { Problem } from "../ui/page";

async function enter({ token, team, isKept }: { token: string; team: string; isKept: boolean }): Promise<void> {
  if (/[^!-~]/.test(token + team)) throw Error("That has characters that no key or team's name has.");
  await send("/me", {}, { token, team });
  signIn({ token, team }, isKept);
}

export function SignIn({ reason }: { reason?: string }): VNode {
  const [{ error, isBusy }, setState] = useState<{ error?: string; isBusy?: boolean }>({ error: reason });
  const form = useRef<HTMLFormElement>(null);
  const login = useGet<{ authorize_url: string | null }>("/login", {}, 0);
  const issuer = login.data?.authorize_url;
  const attempt = (work: Promise<void>) => {
    setState({ isBusy: true });
    work.then(
      () => setState({}),
      (error) => setState({ error: messageOf(error) }),
    );
  };
  const given = () => {
    const {
      key = "",
      team = "",
      keep,
    } = Object.fromEntries(new FormData(form.current ?? undefined)) as Record<string, string>;
    // As `coppice env` prints it, a key has a name and quotes around it.
    return { token: /e2b_[0-9a-f]{40}/.exec(key)?.[0] ?? key.trim(), team: team.trim(), isKept: Boolean(keep) };
  };
  useEffect(() => {
    document.title = "Sign in · Coppice";
    if (isBack()) attempt(finish().then(enter));
  }, []);
  return (
    <main class="alone">
      <h1 class="brand">
        <img src="icon.svg" alt="" /> Coppice
      </h1>
      <form
        ref={form}
        onSubmit={(event) => {
          event.preventDefault();
          attempt(enter(given()));
        }}
      >
        <Problem>{error ?? login.error}</Problem>
        <Field label="API key" name="key" type="password" autocomplete="current-password" required autofocus />
        <p class="dim">
          On a single machine, <code>coppice env</code> prints it.
        </p>
        <Field label="Stay signed in on this device" name="keep" type="checkbox" />
        <button class="primary" aria-busy={isBusy}>
          Sign in
        </button>
        {issuer && (
          <>
            <hr />
            <Field label="Team, if you are in several" name="team" />
            <button type="button" onClick={() => attempt(leaveFor(issuer, given().team, given().isKept))}>
              Use single sign-on
            </button>
          </>
        )}
      </form>
    </main>
  );
}
