// Writes the API's messages as TypeScript, in the shape that REST gives them.

import { readFileSync, writeFileSync } from "node:fs";
import protobuf from "protobufjs";

const FILES = ["coppice", "govern", "agents", "console"];
/** These hold JSON, which is text only in gRPC. */
const JSON_FIELDS = ["Decision.arguments", "HeldRequest.arguments", "ToolStep.args", "ToolResult.result"];

function typeOf(message, field) {
  if (JSON_FIELDS.includes(`${message.name}.${field.name}`)) return "unknown";
  const isMessage = /^[A-Z]/.test(field.type);
  const base = isMessage
    ? field.type
    : ({ string: "string", bytes: "string", bool: "boolean" }[field.type] ?? "number");
  if (field.map) return `Record<string, ${base}>`;
  if (field.repeated) return `${base}[]`;
  return isMessage || field.partOf ? `${base} | null` : base;
}

const messages = FILES.flatMap((name) => {
  const { root } = protobuf.parse(readFileSync(`../proto/coppice/v1/${name}.proto`, "utf8"), { keepCase: true });
  return root.lookup("coppice.v1").nestedArray;
});
const declare = (message) =>
  `export interface ${message.name} {${message.fieldsArray.map((it) => `\n  ${it.name}: ${typeOf(message, it)};`).join("")}\n}\n`;
writeFileSync("src/api/types.ts", messages.map(declare).join(""));
