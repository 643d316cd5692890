// Makes dist/, which is committed so that building Coppice needs no Node. With --check, it fails if that is stale.

import { readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const { outputFiles } = await build({
  entryPoints: { console: "src/main.tsx" },
  outdir: "dist",
  chunkNames: "[name]",
  format: "esm",
  target: "es2022",
  legalComments: "none",
  bundle: true,
  splitting: true,
  minify: true,
  write: false,
});
const libraries = Object.keys(JSON.parse(readFileSync("package.json", "utf8")).dependencies);
const licences = libraries.map((name) => `${name}\n\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}`);
const files = [...outputFiles, { path: "licences.txt", text: licences.join("\n\n") }];

for (const { path, text } of files) {
  const target = `dist/${basename(path)}`;
  if (!process.argv.includes("--check")) writeFileSync(target, text);
  else if (readFileSync(target, "utf8") !== text) throw Error(`${target} is out of date; run \`make console\``);
}
