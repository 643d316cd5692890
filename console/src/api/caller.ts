// Who is signed in. The server decides every call, and this only leaves out what it would refuse.

import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Caller } from "./types";

const ROLES = {
  change: ["member", "admin"],
  review: ["approver", "admin"],
  inspect: ["approver", "member", "admin"],
  administer: ["admin"],
};

export const SignedIn = createContext<Caller>({ key: null, is_operator: false });

export function useMay(what: keyof typeof ROLES | "operate"): boolean {
  const caller = useContext(SignedIn);
  return what === "operate" ? caller.is_operator : ROLES[what].includes(caller.key?.role ?? "");
}
