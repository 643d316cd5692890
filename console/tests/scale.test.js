// Long lists and large trees. One machine cannot hold that many, so the replies are copies of real ones.

import assert from "node:assert/strict";
import { after } from "node:test";
import { api, browse, button, open, see, signIn } from "./rig.js";

const sandbox = await api("POST /sandboxes", { name: "seed" });
const snapshot = await api("POST /sandboxes/seed/snapshots");
after(() => api("DELETE /sandboxes/seed"));

const id = (prefix, number) => prefix + String(number).padStart(16, "0");

async function timed(what, work) {
  const start = performance.now();
  await work();
  console.log(`${what}: ${Math.round(performance.now() - start)} ms`);
}

browse("10,000 sandboxes can be paged, sorted and searched", async (page) => {
  await page.route(/\/api\/v1\/sandboxes\?/, (route) => {
    const from = Number(new URL(route.request().url()).searchParams.get("page_token"));
    const copy = (_, at) => ({
      ...sandbox,
      id: id("sb", from + at),
      name: `rollout-${from + at}`,
      labels: { group: `g${at % 100}.` },
    });
    const next_page_token = from < 9000 ? String(from + 1000) : null;
    return route.fulfill({ json: { sandboxes: Array.from({ length: 1000 }, copy), next_page_token } });
  });
  await signIn(page);
  await timed("listing", () => see(page, "1 to 100 of 10,000"));
  assert.equal(await page.locator("tbody tr").count(), 100);
  await timed("a page", () =>
    page
      .getByText("Next", { exact: true })
      .click()
      .then(() => see(page, "rollout-9899")),
  );
  await timed("a sort", () =>
    page
      .getByText("Sandbox", { exact: true })
      .click()
      .then(() => see(page, /^rollout-0$/)),
  );
  await timed("a search", () =>
    page
      .getByLabel("Find")
      .fill("g77. rollout-77")
      .then(() => see(page, "rollout-7777")),
  );
  assert.deepEqual(await page.locator("tbody a").allInnerTexts(), ["rollout-77", "rollout-777", "rollout-7777"]);
});

browse("a tree of 1,000 snapshots stays narrow, and any node can be reached", async (page) => {
  // A chain of 500, and then a binary tree at its end.
  const parent = (at) => (at <= 500 ? at - 1 : 500 + ((at - 501) >> 1));
  const copy = (_, at) => ({
    ...snapshot,
    id: id("sn", at),
    name: `step-${at}`,
    parent: at ? id("sn", parent(at)) : null,
  });
  const json = { snapshots: Array.from({ length: 1000 }, copy), sandboxes: [{ ...sandbox, snapshot: id("sn", 999) }] };
  await page.route("**/tree", (route) => route.fulfill({ json }));
  await signIn(page);
  const chosen = (name) => page.locator("aside h2", { hasText: new RegExp(`^${name}$`) }).waitFor();
  await timed("drawing", () => open(page, "sandboxes/seed/tree").then(() => chosen("seed")));
  assert.equal(await page.locator("[role=option]").count(), 1002);
  assert.ok((await page.locator(".tree > svg").boundingBox()).width < 300);
  await page.locator(".tree").focus();
  await timed("a key", () => page.keyboard.press("ArrowLeft").then(() => chosen("step-999")));
  await timed("a click", () =>
    page
      .locator(`#${id("sn", 250)}`)
      .click()
      .then(() => chosen("step-250")),
  );
  await button(page.locator("aside"), "Rewind to here").waitFor();
});
