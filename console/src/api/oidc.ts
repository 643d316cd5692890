// Signing in at the operator's issuer, by an authorization code with PKCE. The server redeems the code.

import { post } from "./client";

const ITEM = "coppice.login";

interface Pending {
  state: string;
  verifier: string;
  /** What the user had chosen before leaving. */
  hash: string;
  team: string;
  isKept: boolean;
}

const base64url = (bytes: Uint8Array): string =>
  btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

const random = (): string => base64url(crypto.getRandomValues(new Uint8Array(32)));

const here = (): string => location.origin + location.pathname;

export async function leaveFor(authorizeUrl: string, team: string, isKept: boolean): Promise<void> {
  if (!isSecureContext) throw Error("Single sign-on needs the console to be on HTTPS.");
  const pending: Pending = { state: random(), verifier: random(), hash: location.hash, team, isKept };
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(pending.verifier));
  const url = new URL(authorizeUrl);
  url.searchParams.set("redirect_uri", here());
  url.searchParams.set("state", pending.state);
  url.searchParams.set("code_challenge", base64url(new Uint8Array(digest)));
  url.searchParams.set("code_challenge_method", "S256");
  sessionStorage.setItem(ITEM, JSON.stringify(pending));
  location.assign(url);
}

export const isBack = (): boolean => new URLSearchParams(location.search).has("state");

export async function finish(): Promise<{ token: string; team: string; isKept: boolean }> {
  const answer = new URLSearchParams(location.search);
  const pending = JSON.parse(sessionStorage.getItem(ITEM) ?? "null") as Pending | null;
  sessionStorage.removeItem(ITEM);
  history.replaceState(null, "", here() + (pending?.hash ?? ""));
  if (pending?.state !== answer.get("state")) throw Error("That sign-in did not begin in this tab. Try again.");
  const code = answer.get("code");
  if (!code) throw Error(`The issuer refused: ${answer.get("error_description") ?? answer.get("error")}`);
  const { token } = await post<{ token: string }>("/login", { code, verifier: pending.verifier, redirect_uri: here() });
  return { ...pending, token };
}
