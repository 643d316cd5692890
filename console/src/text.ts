// Values as people read them.

const CONTROL = /[^\P{Cc}\n\t]|[\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
const HIDDEN = /[^\P{Cc}\n\t]|[^\P{Z} ]|[\p{Cf}\p{Co}\p{Cs}\p{Default_Ignorable_Code_Point}]/gu;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const escape = (found: string): string => `\\u{${(found.codePointAt(0) ?? 0).toString(16)}}`;

/** Keeps lines and tabs, and spells out every other control character. */
export const printable = (text: string): string => text.replaceAll("\r\n", "\n").replace(CONTROL, escape);

/** Shows every character. If any would be missed, backslashes are doubled, so that no text can pass for an escape. */
export function exactly(text: string): { text: string; hasEscapes: boolean } {
  const hasEscapes = text.search(HIDDEN) >= 0;
  return { text: hasEscapes ? text.replaceAll("\\", "\\\\").replace(HIDDEN, escape) : text, hasEscapes };
}

export const count = (value: number): string => value.toLocaleString("en", { maximumFractionDigits: 2 });

export const plural = (amount: number, noun: string): string =>
  `${count(amount)} ${noun}${amount === 1 ? "" : noun.endsWith("x") ? "es" : "s"}`;

export function size(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${UNITS[power]}`;
}

const SPANS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;
const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });

export function relative(time: string): string {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const [unit, span] = SPANS.find((it) => Math.abs(seconds) >= it[1]) ?? ["second", 1];
  return RELATIVE.format(Math.round(seconds / span), unit);
}

/** In the reader's own zone. Swedish writes it in the order of ISO 8601. */
export const instant = (time: string): string => new Date(time).toLocaleString("sv");

export const pairs = (map: Record<string, string>): string[] => Object.entries(map).map((it) => it.join("="));

/** Without its empty fields. */
export const json = (value: unknown): string =>
  JSON.stringify(value, (_, it: unknown) => (it === null || (Array.isArray(it) && !it.length) ? undefined : it), 2) ??
  "";

/** A spreadsheet would run text that starts like a formula, so that gets an apostrophe. */
export function csv(rows: (string | number)[][]): string {
  const cell = (value: string | number) =>
    typeof value === "number"
      ? value
      : `"${printable(value)
          .replace(/^(?=\s*[=+\-@＝＋－＠])/, "'")
          .replaceAll('"', '""')}"`;
  return `\u{feff}${rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("")}`;
}
