// The page's address, which is all in the URL's fragment.

import { useEffect, useState } from "preact/hooks";
import { search, type Query } from "./api/client";

export interface Route {
  parts: string[];
  query: Record<string, string>;
}

export const href = (parts: string[], query: Query = {}): string =>
  `#/${parts.map(encodeURIComponent).join("/")}${search(query)}`;

function current(): Route {
  const [, path = "", query] = /^#?([^?]*)(.*)/s.exec(location.hash) ?? [];
  // Unlike decodeURIComponent, this takes any text.
  const decode = (part: string) => new URLSearchParams(`it=${part}`).get("it") ?? "";
  return { parts: path.split("/").filter(Boolean).map(decode), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function go(parts: string[], query?: Query): void {
  location.hash = href(parts, query);
}

/** Changes part of the query, with no step in the browser's history. */
export function refine(change: Query): void {
  const { parts, query } = current();
  history.replaceState(null, "", href(parts, { ...query, ...change }));
  dispatchEvent(new Event("hashchange"));
}

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const listening = new AbortController();
    addEventListener("hashchange", () => setRoute(current()), listening);
    setRoute(current());
    return () => listening.abort();
  }, []);
  return route;
}
