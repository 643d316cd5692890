// A login shell in a sandbox, joined to a terminal.

import type { Terminal } from "@xterm/xterm";
import { ApiError, call, lines, path, post, send } from "../../api/client";
import { sleep } from "../../api/live";
import { credential } from "../../api/session";
import type { Error as Fault, Exit, Process, ProcessList } from "../../api/types";

const ARGV = ["/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}" -l'];
const HANG_UP = 1;
/** With a second between them, these outlast a restart of the server or a move of the sandbox. */
const TRIES = 30;

interface Output {
  next_offset?: number;
  stdout?: string;
  gap?: number;
  exit?: Exit;
  error?: Fault;
}

const bytesOf = (binary: string): Uint8Array<ArrayBuffer> => Uint8Array.from(binary, (it) => it.charCodeAt(0));

const mayPass = (error: unknown): boolean =>
  !(error instanceof ApiError) || ["unreachable", "unavailable", "rate_limited", "overloaded"].includes(error.code);

/** Input goes in order, and with its offset where that is known, so that a retry types nothing twice. */
function keyboard(process: string, offset: number | undefined, signal: AbortSignal): (input: BlobPart) => void {
  const pending: BlobPart[] = [];
  let sending = Promise.resolve();
  const flush = async () => {
    const body = new Blob(pending.splice(0));
    while (body.size && !signal.aborted) {
      try {
        await call(`${process}/stdin`, { method: "POST", query: { offset }, body, signal });
        if (offset !== undefined) offset += body.size;
        return;
      } catch (error) {
        // The output says why.
        if (offset === undefined || !mayPass(error)) return;
        await sleep(1000);
      }
    }
  };
  return (input) => {
    pending.push(input);
    sending = sending.then(flush);
  };
}

async function show(process: string, terminal: Terminal, signal: AbortSignal): Promise<Exit> {
  for (let offset = 0, tries = 0; ; await sleep(1000)) {
    try {
      for await (const it of lines<Output>(await send(`${process}/output`, { query: { offset }, signal }))) {
        if (it.exit) return it.exit;
        if (it.error) throw new ApiError(it.error.code, it.error.message);
        // Waiting for the terminal slows a guest that floods it.
        const shown = it.stdout === undefined ? `\r\n[${it.gap} bytes were lost]\r\n` : bytesOf(atob(it.stdout));
        await new Promise<void>((done) => terminal.write(shown, done));
        [offset, tries] = [it.next_offset ?? offset, 0];
      }
    } catch (error) {
      if (signal.aborted || !mayPass(error) || ++tries > TRIES) throw error;
    }
  }
}

/** The id of the page's shell. A paused one cannot be hung up, and is joined again when it resumes. */
export interface Kept {
  current?: string;
}

async function lives(sandbox: string, id: string): Promise<boolean> {
  const { processes } = await call<ProcessList>(path`/sandboxes/${sandbox}/processes`);
  return processes.some((it) => it.id === id && !it.exit);
}

/** Until the shell ends. The signal hangs it up. */
export async function runShell(sandbox: string, kept: Kept, terminal: Terminal, signal: AbortSignal): Promise<Exit> {
  // A sign-out takes it away before the shell is hung up.
  const as = credential();
  const size = () => ({ columns: terminal.cols, rows: terminal.rows });
  const request = { argv: ARGV, env: { TERM: "xterm-256color" }, terminal: size(), stdin: true, await_reader: true };
  const earlier = kept.current && (await lives(sandbox, kept.current)) ? kept.current : undefined;
  const id = (kept.current = earlier ?? (await post<Process>(path`/sandboxes/${sandbox}/processes`, request)).id);
  const process = path`/sandboxes/${sandbox}/processes/${id}`;
  const tell = (verb: string, body: unknown) =>
    void send(`${process}/${verb}`, { method: "POST", body, keepalive: true }, as).catch(() => undefined);
  const hangUp = () => tell("signal", { signal: HANG_UP });
  const [type, ended] = [keyboard(process, earlier ? undefined : 0, signal), new AbortController()];
  if (signal.aborted) hangUp();
  if (earlier) tell("resize", size());
  signal.addEventListener("abort", hangUp, ended);
  addEventListener("pagehide", hangUp, ended);
  terminal.onData(type);
  terminal.onBinary((input) => type(bytesOf(input)));
  terminal.onResize(() => tell("resize", size()));
  const exit = await show(process, terminal, signal);
  ended.abort();
  return exit;
}
