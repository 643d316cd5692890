// A sandbox's directories and files.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { call, path, saveAs, send } from "../../api/client";
import { acts, useGet, useLive } from "../../api/live";
import type { Directory, DirectoryEntry } from "../../api/types";
import { href } from "../../route";
import { count, size } from "../../text";
import { Action } from "../../ui/action";
import { Filter } from "../../ui/fields";
import { Empty, Loaded, Section } from "../../ui/page";
import { Table, type Column } from "../../ui/table";
import { Block, Time } from "../../ui/values";

const PREVIEW_BYTES = 256 << 10;
/** A download passes through the browser's memory. */
const DOWNLOAD_BYTES = 512 << 20;

interface Place {
  id: string;
  path: string;
  user?: string;
}

const link = ({ id, user }: Place, where: { path?: string; file?: string }): string =>
  href(["sandboxes", id, "files"], { ...where, user });

const join = (folder: string, name: string): string => `${folder.replace(/\/$/, "")}/${name}`;

/** It stops after `most` bytes, since a file of a guest's can be endless. */
async function read(
  { id, ...query }: Place,
  most: number,
  signal: AbortSignal,
): Promise<{ content: Blob; isWhole: boolean }> {
  const reader = (await send(path`/sandboxes/${id}/files`, { query, signal })).body?.getReader();
  const pieces: BlobPart[] = [];
  for (let bytes = 0; bytes <= most;) {
    const piece = (await reader?.read())?.value;
    if (!piece) return { content: new Blob(pieces), isWhole: true };
    pieces.push(piece);
    bytes += piece.length;
  }
  void reader?.cancel();
  return { content: new Blob(pieces).slice(0, most), isWhole: false };
}

function File(place: Place): VNode {
  const leaving = useMemo(() => new AbortController(), []);
  useEffect(() => () => leaving.abort(), []);
  const load = async (signal: AbortSignal) => {
    const { content, isWhole } = await read(place, PREVIEW_BYTES, signal);
    return { text: await content.text(), isWhole };
  };
  const download = async () => {
    const { content, isWhole } = await read(place, DOWNLOAD_BYTES, leaving.signal);
    if (!isWhole) throw Error(`It is over ${size(DOWNLOAD_BYTES)}. Use coppice cp.`);
    saveAs(place.path.split("/").at(-1) ?? "", content);
  };
  return (
    <Section title={place.path} actions={<Action label="Download" run={download} />}>
      <Loaded live={useLive(JSON.stringify(place), load, 0)}>
        {({ text, isWhole }) =>
          !text || text.includes("\0") ? (
            <Empty>{text ? "It is not UTF-8 text." : "It is empty."}</Empty>
          ) : (
            <>
              <Block>{text}</Block>
              {!isWhole && <p class="dim">{`This is its first ${size(PREVIEW_BYTES)}.`}</p>}
            </>
          )
        }
      </Loaded>
    </Section>
  );
}

function Upload({ id, path: folder, user }: Place): VNode {
  const input = useRef<HTMLInputElement>(null);
  const run = async () => {
    for (const body of [...(input.current?.files ?? [])]) {
      await call(path`/sandboxes/${id}/files`, { method: "PUT", query: { path: join(folder, body.name), user }, body });
    }
  };
  return (
    <Action label="Upload" run={run}>
      <label>
        <span>{`Files for ${folder}. Each replaces any of its name.`}</span>
        <input ref={input} type="file" multiple required />
      </label>
    </Action>
  );
}

function Listing({ place, of: { path: folder, entries, truncated } }: { place: Place; of: Directory }): VNode {
  const name = (it: DirectoryEntry) => {
    const whole = join(folder, it.name);
    const where = it.file_type === "directory" ? { path: whole } : { path: folder, file: whole };
    const text = it.name + (it.file_type === "directory" ? "/" : "");
    return (
      <>
        {it.file_type === "special" ? text : <a href={link(place, where)}>{text}</a>}
        {it.target && <span class="dim">{` → ${it.target}`}</span>}
      </>
    );
  };
  const columns: Column<DirectoryEntry>[] = [
    { title: "Name", cell: name, order: (it) => it.name },
    { title: "Size", cell: (it) => it.file_type === "file" && size(it.size_bytes), order: (it) => it.size_bytes },
    { title: "Mode", cell: (it) => <code>{it.mode}</code>, isMinor: true },
    { title: "Owner", cell: (it) => it.owner, isMinor: true },
    { title: "Changed", cell: (it) => <Time at={it.modified_at} />, order: (it) => it.modified_at, isMinor: true },
  ];
  const parts = folder.split("/").filter(Boolean);
  return (
    <>
      <div class="heading">
        <nav class="crumbs" aria-label="Directory">
          {["", ...parts].map((part, at) => (
            <a href={link(place, { path: `/${parts.slice(0, at).join("/")}` })}>{`${part}/`}</a>
          ))}
        </nav>
        <div class="actions">
          <button onClick={() => acts.dispatchEvent(new Event("change"))}>Refresh</button>
          <Upload {...place} path={folder} />
        </div>
      </div>
      <Table key={folder} rows={entries} columns={columns} id={(it) => it.name} empty="This directory is empty." />
      {truncated && <p class="caution">{`It has more than these ${count(entries.length)}.`}</p>}
    </>
  );
}

export function Files({ id, query }: { id: string; query: Record<string, string> }): VNode {
  const place = { id, path: query.path ?? ".", user: query.user };
  const live = useGet<Directory>(path`/sandboxes/${id}/directory`, { path: place.path, user: place.user }, 0);
  return (
    <>
      <div class="filters">
        <Filter label="Directory" name="path" query={query} placeholder="where commands start" resets="file" />
        <Filter label="Read and write as" name="user" query={query} placeholder="the template's" />
      </div>
      {query.file && <File {...place} path={query.file} />}
      <Loaded live={live}>{(it) => <Listing place={place} of={it} />}</Loaded>
    </>
  );
}
