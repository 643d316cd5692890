// A browser, and calls to the server that COPPICE_URL names. tests/tests/e2e/console.rs starts that.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

export const { COPPICE_URL: url, COPPICE_API_KEY: key } = process.env;
export const WIDE = { width: 1280, height: 800 };
export const PHONE = { width: 375, height: 740 };
export const MARKUP = `<img src=x onerror="document.title='run'"><b>bold</b>`;

assert.match(url, /^http:\/\/127\./);
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium-headless-shell" });
after(() => browser.close());

export async function api(route, body) {
  const [method, path] = route.split(" ");
  const headers = { authorization: `Bearer ${key}` };
  const reply = await fetch(`${url}/api/v1${path}`, { method, headers, body: JSON.stringify(body) });
  const text = await reply.text();
  assert.equal(reply.status, 200, `${route}: ${text}`);
  return JSON.parse(text);
}

export async function sh(sandbox, script) {
  const { exit_code, stdout, stderr } = await api(`POST /sandboxes/${sandbox}/exec`, { argv: ["sh", "-c", script] });
  assert.equal(exit_code, 0, stderr);
  return stdout.trim();
}

export const button = (within, name) => within.getByRole("button", { name, exact: true });
export const see = (within, text) => within.getByText(text).first().waitFor();
export const open = (page, address) => page.goto(`${url}/console/#/${address}`);

export async function signIn(page, secret = key) {
  await page.getByLabel("API key").fill(secret);
  await page.keyboard.press("Enter");
  await button(page, "Sign out").waitFor();
}

/** Presses a button that asks first, and then the same one in its dialog. Returns the dialog. */
export async function confirm(within, name, fields = {}) {
  await button(within, name).click();
  const dialog = (within.page?.() ?? within).getByRole("dialog");
  for (const [label, value] of Object.entries(fields)) await dialog.getByLabel(label).fill(value);
  await button(dialog, name).click();
  return dialog;
}

/** A case starts at the sign-in page, and fails on any error in a script or breach of the content security policy. */
export function browse(name, run, options = {}) {
  test(name, async () => {
    const context = await browser.newContext({ viewport: WIDE, ...options });
    // It only turns a hang into a failure.
    context.setDefaultTimeout(Number(process.env.COPPICE_TEST_PATIENCE_MS ?? 300_000));
    const [page, faults] = [await context.newPage(), []];
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("console", (it) => /Content Security Policy|Trusted/.test(it.text()) && faults.push(it.text()));
    await page.goto(url);
    try {
      await run(page);
    } catch (error) {
      console.error(await page.locator("body").innerText(), faults);
      throw error;
    } finally {
      await context.close();
    }
    assert.deepEqual(faults, []);
  });
}
