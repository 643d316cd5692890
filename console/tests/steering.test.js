// Real sandboxes, steered from the browser. Each case goes on from the one before.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after } from "node:test";
import { MARKUP, PHONE, WIDE, api, browse, button, confirm, open, see, sh, signIn } from "./rig.js";

const allow = [
  { host: "api.test", paths: ["/inbox/console"], methods: ["POST"], secret: "token", approval: true },
  { host: "api.test", paths: ["/inbox/notes"] },
];
const grant = {
  goal: "Fix the failing test, and open a pull request",
  allow,
  budget: { requests: 100, irreversible: 8 },
};
const build = await api("POST /builds", { names: ["app"], dockerfile: `FROM base\nRUN echo '<b>built</b>'` });
after(async () => {
  for (const { id } of (await api("GET /sandboxes")).sandboxes) await api(`DELETE /sandboxes/${id}`);
});

const node = (page, name) => page.getByRole("option").filter({ has: page.getByText(name, { exact: true }) });

browse("the list follows what happens, and shows a label full of markup as text", async (page) => {
  await signIn(page);
  await see(page, "No sandboxes yet");
  await api("POST /sandboxes", { name: "work", grant, labels: { project: "acme" } });
  await api("POST /sandboxes", { name: "sly", labels: { note: `${MARKUP}\u202e`, project: "=1+1" } });
  await see(page.getByRole("row").filter({ hasText: "sly" }), `note=${MARKUP}\\u{202e}`);
  assert.deepEqual([await page.locator("main img, main b").count(), await page.title()], [0, "Sandboxes · Coppice"]);
  await api("POST /sandboxes/sly/pause");
  await see(page.getByRole("row").filter({ hasText: "sly" }), "paused");

  await open(page, "usage?label=project");
  await see(page, "=1+1");
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Export CSV").click()]);
  assert.match(readFileSync(await download.path(), "utf8"), /^"default","'=1\+1",[\d.]+,/m);
});

browse("typing in the terminal changes files, which the file browser shows", async (page) => {
  await signIn(page);
  await page.getByRole("link", { name: "work", exact: true }).click();
  await page.getByRole("img", { name: "Memory over time" }).waitFor();
  await page.getByRole("link", { name: "Terminal" }).click();
  const screen = page.locator(".xterm-rows");
  await see(screen, "$");
  await page.keyboard.type("echo '<b>één</b>' > '<i>note'; printf '\\e[38;2;1;2;3m%s\\e[0m\\n' $((6*7))x\n");
  const colour = screen.getByText("42x").evaluate((it) => getComputedStyle(it).color);
  assert.equal(await colour, "rgb(1, 2, 3)");

  await page.getByRole("link", { name: "Files" }).click();
  await page.getByRole("link", { name: "<i>note" }).click();
  await see(page.locator("pre"), "<b>één</b>");
  await sh("work", "truncate -s 4E /dev/shm/vast");
  await open(page, page.url().split("#/")[1].split("?")[0] + "?path=/dev/shm");
  await see(page, "4194304 TiB");
  await page.goBack();
  await page.getByRole("link", { name: "<i>note" }).waitFor();
  await button(page, "Upload").click();
  await page
    .locator("[type=file]")
    .setInputFiles({ name: "a #1.txt", mimeType: "text/plain", buffer: Buffer.from("sent") });
  await button(page.getByRole("dialog"), "Upload").click();
  await page.getByRole("link", { name: "a #1.txt" }).waitFor();
  assert.equal(await sh("work", "cat 'a #1.txt'"), "sent");

  await page.getByRole("link", { name: "Terminal" }).click();
  await see(screen, "42x");
  await page.locator(".xterm-helper-textarea:focus").waitFor({ state: "attached" });
  await page.keyboard.type("code=3; echo set$code\n");
  await see(screen, "set3");
  await button(page, "Pause").click();
  await button(page, "Resume").click();
  await see(screen, "set3");
  await page.keyboard.type("exit $code\n");
  await see(page, "ended with code 3");

  await button(page, "Start a new shell").click();
  await screen.getByText("42x").waitFor({ state: "detached" });
  await see(screen, "$");
  await button(page, "Sign out").click();
  await sh("work", "while grep -qx bash /proc/[0-9]*/comm; do sleep 0.2; done");
});

browse("the tree marks effects on its edges, and forks, compares and rewinds from a node", async (page) => {
  await sh("work", "echo one > state");
  await api("POST /sandboxes/work/snapshots", { name: "clean" });
  await sh("work", "echo two > state; touch $(seq -f many%g 120); curl -sSf -d x https://api.test/inbox/notes");
  await api("POST /sandboxes/work/snapshots", { name: "posted" });
  await sh("work", "curl -sSf -d y https://api.test/inbox/notes; curl -sSf -d z https://api.test/inbox/notes");
  await signIn(page);
  await open(page, "sandboxes/work/tree");
  await see(node(page, "posted"), "1 effect");
  await see(node(page, "work"), "2 effects");

  await page.getByRole("listbox").focus();
  for (const name of ["posted", "clean"]) {
    await page.keyboard.press("ArrowUp");
    await page.getByRole("heading", { name }).waitFor();
  }
  const panel = page.getByRole("complementary");
  await see(await confirm(panel, "Fork from here", { Name: "branch" }), "Made branch");
  await page.keyboard.press("Escape");
  await see(node(page, "branch"), "running");
  assert.equal(await sh("branch", "cat state"), "one");

  const changes = await confirm(panel, "Diff", { "Only this path": "/home" });
  await button(changes, "Next").click();
  await see(changes, "/home/user/state");
  await page.keyboard.press("Escape");
  const rewound = await confirm(panel, "Rewind to here");
  await see(rewound, "not undone");
  assert.equal(await rewound.getByRole("link", { name: "POST api.test:443/inbox/notes" }).count(), 3);
  await page.keyboard.press("Escape");
  await see(node(page, "Left by a rewind"), "2 effects");
  assert.equal(await sh("work", "cat state"), "one");

  const [loser] = (await api("POST /sandboxes/branch/fork")).sandboxes;
  await sh(loser.id, "curl -sSf -d w https://api.test/inbox/notes");
  await api(`DELETE /sandboxes/${loser.id}`);
  await see(node(page, "A removed sandbox"), "1 effect");
});

const ask = (body) =>
  sh(
    "work",
    `curl -sS -H 'Coppice-Wait: 300' -H 'Coppice-Intent: <b>the tests pass</b>' -d '${body}' https://api.test/inbox/console`,
  );

browse(
  "an approver on a phone sees the exact request, and what is approved arrives",
  async (page) => {
    await signIn(page, (await api("POST /keys", { name: "phone", role: "approver" })).secret);
    await see(page, "Nothing waits");
    const approved = ask("title=Fix\u200b<script>");
    await page.getByRole("link", { name: "POST https://api.test/inbox/console" }).tap();
    for (const text of [grant.goal, "<b>the tests pass</b>", "title=Fix\\u{200b}<script>", "hidden characters"])
      await see(page, text);
    await see(page, "What it had been given before");
    assert.equal(await page.getByRole("link", { name: "stdin" }).count(), 1);
    await button(page, "Approve").tap();
    assert.equal(await approved, '{"decision":"approve"}');
    await see(page, "You approved it. Its state is done");
    await page.getByRole("link", { name: "work", exact: true }).waitFor();

    const denied = ask("title=Other");
    await page.getByRole("link", { name: "Back to the inbox" }).tap();
    await page.getByRole("link", { name: "POST https://api.test/inbox/console" }).tap();
    await confirm(page, "Deny", { "Why, for the caller": "Not that one" });
    assert.match(await denied, /approval_denied.*Not that one/);
  },
  { viewport: PHONE, hasTouch: true, isMobile: true },
);

browse("an agent is answered, a key is made and revoked, and a quota is changed", async (page) => {
  const model = { url: "https://api.test/scripted/console", name: "scripted", secret: "token" };
  await api("PUT /agents/planner", {
    manifest: { goal: "Book my trips", model, grant: { budget: { tokens: 500_000 } } },
  });
  await signIn(page);
  await open(page, "agents/planner");
  await confirm(page, "Send", { Message: `SCRIPT ${JSON.stringify([["ask_owner", { question: MARKUP }]])}` });
  await page.getByRole("heading", { name: "It asks" }).waitFor();
  await confirm(page, "Answer", { "Your answer": "By train" });
  await see(page, '["By train"]');

  await open(page, "keys");
  await see(await confirm(page, "Create", { Name: "made" }), /^e2b_[0-9a-f]{40}$/);
  await page.keyboard.press("Escape");
  const row = page.getByRole("row").filter({ has: page.getByRole("cell", { name: "made", exact: true }) });
  await confirm(row, "Revoke");
  await see(row, "revoked");

  await open(page, "quotas");
  await confirm(page, "Change", { Sandboxes: "20", "Memory, in GiB": "16.5" });
  await see(page, "of 16.5 GiB");
  assert.equal((await api("GET /team")).quota.sandboxes, 20);
});

browse("a page says when the server is away, and recovers", async (page) => {
  await signIn(page);
  await page.route("**/api/v1/secrets*", (route) => route.abort());
  await open(page, "secrets");
  await see(page.getByRole("alert"), "does not answer");
  await page.unrouteAll();
  await see(page, "api.test");
  await open(page, "sandboxes/nonesuch");
  await see(page, "no such sandbox");
  await open(page, "audit");
  await page.getByLabel("Until").pressSequentially("12312026");
  await page.waitForURL(/until=2026-12-31/);
});

browse("every page has its content, and fits a wide screen and a narrow one", async (page) => {
  const pending = ask('{"title": "Fix the retry test", "base": "main"}');
  await signIn(page);
  await open(page, "approvals");
  const approval = (await page.locator("a.card").getAttribute("href")).split("/").at(-1);
  const { decision } = await api(`GET /approvals/${approval}`);
  const { id: posted } = await api("GET /snapshots/posted");
  const pages = {
    sandboxes: ["sandboxes", "project=acme"],
    overview: ["sandboxes/work", "Irreversible effects"],
    terminal: ["sandboxes/work/terminal", "$"],
    files: ["sandboxes/work/files?file=state", "a #1.txt"],
    logs: ["sandboxes/work/logs", "coppice:"],
    tree: [`sandboxes/work/tree?node=${posted}`, "Effects on the way here"],
    approvals: ["approvals", grant.goal],
    approval: [`approvals/${approval}`, "What it had been given before"],
    agents: ["agents", "planner"],
    agent: ["agents/planner", '["By train"]'],
    audit: ["audit?sandbox=work&kind=http", "/inbox/notes"],
    why: [`audit/${decision}`, "The grant that it was decided by"],
    usage: ["usage", "Irreversible effects"],
    templates: ["templates", "1 run"],
    build: [`templates/${build.id}`, "<b>built</b>"],
    secrets: ["secrets", "api.test"],
    keys: ["keys", "revoked"],
    quotas: ["quotas", "of 16.5 GiB"],
    nodes: ["nodes", "ready"],
    "sign-in": ["", "API key"],
  };
  for (const [name, [address, text]] of Object.entries(pages)) {
    await (address ? open(page, address) : button(page, "Sign out").click());
    await page.getByRole("main").getByText(text).first().waitFor({ state: "attached" });
    await page.waitForFunction(() => !document.querySelector(".loading"));
    for (const [size, viewport, colorScheme] of [
      ["narrow", PHONE, "dark"],
      ["wide", WIDE, "light"],
    ]) {
      await page.setViewportSize(viewport);
      await page.emulateMedia({ colorScheme });
      await page.waitForFunction(() => document.documentElement.scrollWidth <= innerWidth);
      const folder = process.env.COPPICE_TEST_SCREENSHOTS;
      if (folder) await page.screenshot({ path: `${folder}/${name}-${size}.png` });
    }
    if (address) assert.deepEqual(await page.getByRole("alert").allInnerTexts(), [], name);
  }
  await api(`POST /approvals/${approval}/deny`);
  await pending;
});
