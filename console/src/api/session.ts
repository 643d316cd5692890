// The key or token that calls are made with. It is never in a cookie or a URL.

export interface Credential {
  token: string;
  team: string;
}

const ITEM = "coppice.credential";

let current = JSON.parse(sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM) ?? "null") as Credential | null;

export const credential = (): Credential | null => current;

/** Its `change` events have the reason for a sign-out as their detail. */
export const session = new EventTarget();

export function signIn(given: Credential, isKept: boolean): void {
  current = given;
  (isKept ? localStorage : sessionStorage).setItem(ITEM, JSON.stringify(given));
  session.dispatchEvent(new CustomEvent("change"));
}

export function signOut(reason?: string): void {
  current = null;
  [localStorage, sessionStorage].forEach((it) => it.removeItem(ITEM));
  session.dispatchEvent(new CustomEvent("change", { detail: reason }));
}

// A sign-out in one tab reaches the others that share its credential.
addEventListener("storage", (event) => {
  if (event.key === ITEM && !event.newValue && !sessionStorage.getItem(ITEM)) signOut();
});
