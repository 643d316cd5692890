// Data that keeps itself fresh while its tab is in view.

import { useEffect, useState } from "preact/hooks";
import { ApiError, call, messageOf, search, type Query } from "./client";

export interface Live<T> {
  data?: T;
  /** Of the latest attempt. Earlier data stays beside it. */
  error?: string;
  code?: string;
  reload: () => void;
}

/** Its `change` events tell all data on the page that something has been done. */
export const acts = new EventTarget();

export const sleep = (ms: number): Promise<void> => new Promise((done) => setTimeout(done, ms));

/** `work` runs while the tab is in view, and starts again for a new `key` or an act. Returns how to start it again. */
export function useWhileVisible(key: string, work: (signal: AbortSignal) => Promise<void>): () => void {
  const [round, setRound] = useState(0);
  const again = () => setRound((it) => it + 1);
  useEffect(() => {
    const running = new AbortController();
    document.addEventListener("visibilitychange", again, running);
    acts.addEventListener("change", again, running);
    if (!document.hidden) void work(running.signal);
    return () => running.abort();
  }, [key, round]);
  return again;
}

/** `key` names what is loaded. With `seconds` of 0 it is not polled. */
export function useLive<T>(key: string, load: (signal: AbortSignal) => Promise<T>, seconds = 5): Live<T> {
  const [state, setState] = useState<{ key: string; data?: T; error?: string; code?: string }>({ key });
  const reload = useWhileVisible(key, async (signal) => {
    do {
      const started = Date.now();
      const found = await load(signal).then(
        (data) => ({ data, error: undefined, code: undefined }),
        (error) => ({ error: messageOf(error), code: error instanceof ApiError ? error.code : undefined }),
      );
      if (signal.aborted) return;
      setState((old) => ({ ...(old.key === key && old), key, ...found }));
      // What is slow to load keeps the server busy for a fifth of the time at most.
      await sleep(Math.max(seconds * 1000, 4 * (Date.now() - started)));
    } while (seconds && !signal.aborted);
  });
  return { ...(state.key === key && state), reload };
}

export const useGet = <T>(route: string, query: Query = {}, seconds = 5): Live<T> =>
  useLive(route + search(query), (signal) => call<T>(route, { query, signal }), seconds);
