// The names of the sandboxes and agents that records know only by id.

import { call, path } from "./client";
import { useLive } from "./live";

/** Each takes a request. */
const MOST = 20;
const LISTS: Record<string, string> = { sb: "/sandboxes", ag: "/agents" };

/** By id. One that is gone, or has no name, is absent. */
export function useNames(ids: string[]): Record<string, string | undefined> {
  const wanted = [...new Set(ids)].slice(0, MOST);
  const load = async (signal: AbortSignal) => {
    const entry = async (id: string) => {
      const list = LISTS[id.slice(0, 2)];
      const found = list ? await call<{ name?: string }>(list + path`/${id}`, { signal }).catch(() => null) : null;
      return [id, found?.name] as const;
    };
    return Object.fromEntries(await Promise.all(wanted.map(entry)));
  };
  return useLive(wanted.join(), load, 0).data ?? {};
}
