// The team's sandboxes, listed once and then kept up by its events.

import { useState } from "preact/hooks";
import { ApiError, all, call, lines, messageOf, path, send } from "./client";
import { sleep, useWhileVisible, type Live } from "./live";
import type { Event, Sandbox } from "./types";

const TICK_MS = 500;
/** Past this many changes in a tick, listing them all is cheaper. */
const MOST_LOOKUPS = 20;
/** No event tells of a change of activity, so the list is read again: after this long, and this much more a sandbox. */
const [RELIST_MS, RELIST_MS_EACH] = [10_000, 10];

async function follow(signal: AbortSignal, show: (sandboxes: Sandbox[]) => void): Promise<void> {
  // Opened first, so that no change falls between the list and the events.
  const events = await send("/events", { query: { follow: true }, signal });
  const changed = new Set<string>();
  let isOpen = true;
  void (async () => {
    for await (const event of lines<Event>(events)) changed.add(event.sandbox);
  })()
    .catch(() => undefined)
    .finally(() => (isOpen = false));
  let [known, listAt] = [new Map<string, Sandbox>(), 0];
  const lookUp = async (id: string) => {
    try {
      known.set(id, await call(path`/sandboxes/${id}`, { signal }));
    } catch (error) {
      if (!(error instanceof ApiError && error.code === "sandbox_not_found")) throw error;
      known.delete(id);
    }
  };
  while (isOpen) {
    const [ids, started] = [[...changed], Date.now()];
    changed.clear();
    if (started >= listAt || ids.length > MOST_LOOKUPS) {
      known = new Map((await all<Sandbox>("/sandboxes", "sandboxes", { signal })).map((it) => [it.id, it]));
      listAt = Date.now() + RELIST_MS + RELIST_MS_EACH * known.size;
      show([...known.values()]);
    } else if (ids.length) {
      await Promise.all(ids.map(lookUp));
      show([...known.values()]);
    }
    // A busy team keeps the server listing for a fifth of the time at most.
    await sleep(Math.max(TICK_MS, 4 * (Date.now() - started)));
  }
}

export function useSandboxes(): Live<Sandbox[]> {
  const [state, setState] = useState<{ data?: Sandbox[]; error?: string }>({});
  const reload = useWhileVisible("", async (signal) => {
    while (!signal.aborted) {
      const attempt = new AbortController();
      await follow(AbortSignal.any([signal, attempt.signal]), (data) => setState({ data })).catch(
        (error) => signal.aborted || setState((old) => ({ ...old, error: messageOf(error) })),
      );
      attempt.abort();
      await sleep(2000);
    }
  });
  return { ...state, reload };
}
