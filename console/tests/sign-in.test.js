// Keys, roles and single sign-on.

import assert from "node:assert/strict";
import { createHash, generateKeyPairSync, sign } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { after } from "node:test";
import { api, browse, button, open, see, signIn, url } from "./rig.js";

const ISSUER = new URL(process.env.COPPICE_OIDC_ISSUER);
const { publicKey, privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
let [asked, groups] = [undefined, ["staff"]];

function token() {
  const claims = { iss: ISSUER.origin, aud: "console", exp: Math.floor(Date.now() / 1000) + 3600, groups };
  const signed = [{ alg: "ES256", kid: "k" }, claims]
    .map((it) => Buffer.from(JSON.stringify(it)).toString("base64url"))
    .join(".");
  return `${signed}.${sign("sha256", Buffer.from(signed), { key: privateKey, dsaEncoding: "ieee-p1363" }).toString("base64url")}`;
}

const issuer = createServer(async (request, response) => {
  const { pathname, searchParams } = new URL(request.url, ISSUER);
  const answer = (body, status = 200) => response.writeHead(status).end(JSON.stringify(body));
  if (pathname === "/keys") return answer({ keys: [{ ...publicKey.export({ format: "jwk" }), kid: "k" }] });
  if (pathname === "/authorize") {
    asked = Object.fromEntries(searchParams);
    return response.writeHead(302, { location: `${asked.redirect_uri}?code=once&state=${asked.state}` }).end();
  }
  if (pathname === "/token") {
    const form = Object.fromEntries(new URLSearchParams(await text(request)));
    const isRight =
      request.headers.authorization === `Basic ${btoa("console:s%3Acret")}` &&
      form.code === "once" &&
      form.redirect_uri === asked.redirect_uri &&
      createHash("sha256").update(form.code_verifier).digest("base64url") === asked.code_challenge;
    return isRight ? answer({ id_token: token() }) : answer({ error: "invalid_grant" }, 400);
  }
  const at = (path) => `${ISSUER.origin}/${path}`;
  answer({ jwks_uri: at("keys"), authorization_endpoint: at("authorize"), token_endpoint: at("token") });
});
await new Promise((done) => issuer.listen(Number(ISSUER.port), ISSUER.hostname, done));
after(() => issuer.close().closeAllConnections());

browse("a key signs in for this tab, and one that is revoked is signed out", async (page) => {
  await page.getByLabel("API key").fill("e2b_wrong");
  await page.keyboard.press("Enter");
  await see(page.getByRole("alert"), "not valid");

  const { id, secret } = await api("POST /keys", { name: "onlooker", role: "viewer" });
  await signIn(page, `export COPPICE_API_KEY='${secret}'`);
  await page.reload();
  await see(page, "default · viewer");
  await see(page, "No sandboxes yet");
  assert.equal((await button(page, "Create").count()) + (await page.getByRole("link", { name: "Keys" }).count()), 0);
  assert.deepEqual(
    [await page.evaluate(() => localStorage.getItem("coppice.credential")), await page.context().cookies()],
    [null, []],
  );

  await api(`DELETE /keys/${id}`);
  await see(page.getByRole("alert"), "revoked");
  await page.getByLabel("API key").waitFor();
});

browse("the issuer signs in whom a key's claim names, at the page that they wanted", async (page) => {
  await api("POST /keys", { name: "staff", role: "approver", claim: "groups=staff" });
  await open(page, "secrets");
  await button(page, "Use single sign-on").click();
  await see(page, "default · approver");
  assert.deepEqual([page.url(), asked.client_id, asked.response_type], [`${url}/console/#/secrets`, "console", "code"]);

  await button(page, "Sign out").click();
  groups = ["strangers"];
  await button(page, "Use single sign-on").click();
  await see(page.getByRole("alert"), "no key names a claim");
  await page.goto(`${url}/console/?code=once&state=${asked.state}`);
  await see(page.getByRole("alert"), "did not begin in this tab");
  const body = JSON.stringify({ code: "once", verifier: "guessed", redirect_uri: asked.redirect_uri });
  assert.equal(
    (await (await fetch(`${url}/api/v1/login`, { method: "POST", body })).json()).error.code,
    "login_failed",
  );
});

browse("the policy refuses markup and inline script", async (page) => {
  const policy = (await fetch(`${url}/console/`)).headers.get("content-security-policy");
  assert.ok(policy.includes("default-src 'none'") && !/unsafe|\*/.test(policy), policy);
  const other = await page.context().newPage();
  await other.goto(url);
  await assert.rejects(
    other.evaluate(() => (document.body.innerHTML = "<b>")),
    /TrustedHTML/,
  );
});
