// Calls to the REST API.

import { credential, signOut } from "./session";
import type { Error as Fault } from "./types";

export type Query = Record<string, string | number | boolean | null | undefined>;

export interface Options {
  method?: string;
  query?: Query;
  /** A blob is sent as it is, and anything else as JSON. */
  body?: unknown;
  signal?: AbortSignal;
  keepalive?: boolean;
}

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** A tag for paths, which keeps each value to one segment. */
export function path(parts: TemplateStringsArray, ...values: string[]): string {
  if (values.some((it) => /^\.\.?$/.test(it))) throw new ApiError("invalid_argument", "Nothing has that name.");
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export function search(query: Query): string {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

export async function send(
  route: string,
  { query = {}, body, ...rest }: Options = {},
  as = credential(),
): Promise<Response> {
  const headers = new Headers();
  if (as) headers.set("Authorization", `Bearer ${as.token}`);
  if (as?.team) headers.set("Coppice-Team", as.team);
  const content = body instanceof Blob ? body : JSON.stringify(body);
  const sent = fetch(`../api/v1${route}${search(query)}`, { ...rest, headers, body: content, cache: "no-store" });
  const response = await sent.catch(() => {
    throw new ApiError("unreachable", "The server does not answer.");
  });
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => ({}))) as { error?: Fault };
  if (response.status === 401 && as && as === credential()) signOut(error?.message);
  throw new ApiError(error?.code ?? "unknown", error?.message ?? `The server answered ${response.status}.`);
}

/** A number that JavaScript would round is shown as it was written, since an approver must see what will be sent. */
function keepDigits(_: string, value: unknown, context?: { source?: string }): unknown {
  if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
  const toJSON = () =>
    context?.source
      ? (JSON as JSON & { rawJSON(text: string): unknown }).rawJSON(context.source)
      : `about ${value}: this browser cannot show so large a number exactly`;
  return Object.assign(new Number(value), { toJSON });
}

export async function call<T>(route: string, options: Options = {}): Promise<T> {
  const text = await (await send(route, options)).text();
  return JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined) as T;
}

export const post = <T>(route: string, body: unknown = {}): Promise<T> => call<T>(route, { method: "POST", body });

export const remove = (route: string): Promise<unknown> => call(route, { method: "DELETE" });

/** Every item of a paged list, whose pages have them under that `field`. */
export async function all<T>(route: string, field: string, options: Options = {}): Promise<T[]> {
  const items: T[] = [];
  let page_token: string | null = null;
  do {
    const query = { ...options.query, page_size: 1000, page_token };
    const page: Record<string, unknown> = await call(route, { ...options, query });
    items.push(...(page[field] as T[]));
    page_token = page.next_page_token as string | null;
  } while (page_token);
  return items;
}

/** A reply that has one JSON object to a line. */
export async function* lines<T>(response: Response): AsyncGenerator<T> {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader?.read(); piece?.value !== undefined; piece = await reader?.read()) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop() ?? "";
    for (const line of whole) yield JSON.parse(line) as T;
  }
}

export function saveAs(name: string, content: BlobPart): void {
  // Under this type, a browser that opens the link shows nothing of it as a page of ours.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
