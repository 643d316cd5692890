#!/usr/bin/python3
"""Headless Chromium as an MCP server on stdin and stdout. Its callers share it, so each call has a profile of its own."""

import fcntl
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

Json = dict[str, Any]

AUTHORITY = "/usr/local/share/ca-certificates/coppice-gate.crt"
# Coppice waits 600 s for a start, and 300 s for a call.
START_SECONDS, SECONDS, CLOSE_SECONDS = 540, 240, 30
FLAGS = (
    "--remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,960"
)

# A name that the gate does not grant does not resolve. With no network device, Chromium may give the second for that.
UNRESOLVED = ("net::ERR_NAME_NOT_RESOLVED", "net::ERR_INTERNET_DISCONNECTED")

PAGE = """({url: location.href, title: document.title, text: (document.body?.innerText ?? "").slice(0, 100000),
    links: [...document.links].slice(0, 200).map(it => [it.innerText.trim().slice(0, 200), it.href.slice(0, 2000)])})"""
# With no network device, pages would be told that they are offline.
ONLINE = "Object.defineProperty(Navigator.prototype, 'onLine', {get: () => true})"
FOCUS = """(selector => {
    const found = document.querySelector(selector);
    if (!found) throw Error("nothing matches " + selector);
    found.focus();
    return found;
})"""

TEXT = {"type": "string"}
STEP = {
    "type": "object",
    "properties": {"selector": TEXT, "text": TEXT},
    "required": ["selector"],
    "additionalProperties": False,
}
URL = {"type": "string", "pattern": "^https?://"}
STEPS = {
    "type": "array",
    "items": STEP,
    "maxItems": 32,
    "description": "Each types its text into what its CSS selector matches, or with no text clicks that",
}
TOOLS: dict[str, tuple[str, Json]] = {
    "read": ("Open a page, and get its text and links.", {"url": URL}),
    "screenshot": ("Open a page, and get a picture of it.", {"url": URL}),
    "act": ("Open a page, click and type in it, and get the text and links that it ends at.", {"url": URL, "steps": STEPS}),
}


def trust_the_gate() -> None:
    """Chromium has roots of its own, and takes more only from NSS."""
    folder = Path.home() / ".pki/nssdb"
    if not folder.exists():
        folder.mkdir(parents=True)
        subprocess.run(["certutil", "-d", f"sql:{folder}", "-N", "--empty-password"], check=True)
    subprocess.run(["certutil", "-d", f"sql:{folder}", "-A", "-t", "C,,", "-n", "gate", "-i", AUTHORITY], check=True)


class Browser:
    """It speaks the DevTools protocol on descriptors 3 and 4, with a NUL after each message."""

    def __init__(self) -> None:
        trust_the_gate()
        (commands, write), (self._replies, replies) = os.pipe(), os.pipe()
        ends = [fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 5) for it in (commands, replies)]
        script = f'exec chromium-headless-shell {FLAGS} 3<&{ends[0]} 4>&{ends[1]} < /dev/null >&2'
        self._process = subprocess.Popen(["bash", "-c", script], pass_fds=ends)
        for end in (commands, replies, *ends):
            os.close(end)
        self._commands, self._unread, self._last_id = os.fdopen(write, "wb"), b"", 0
        self._deadline, self._session, self._loading = 0.0, "", set[str]()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._replies)

    def _receive(self) -> Json:
        while b"\0" not in self._unread:
            if not select.select([self._replies], [], [], max(0, self._deadline - time.monotonic()))[0]:
                raise TimeoutError("the page took too long")
            if not (more := os.read(self._replies, 1 << 20)):
                raise ConnectionError("Chromium has ended")
            self._unread += more
        line, self._unread = self._unread.split(b"\0", 1)
        message: Json = json.loads(line)
        if message.get("sessionId") == self._session:
            if message.get("method") in ("Page.frameRequestedNavigation", "Page.frameStartedLoading"):
                self._loading.add(message["params"]["frameId"])
            elif message.get("method") == "Page.frameStoppedLoading":
                self._loading.discard(message["params"]["frameId"])
            elif message.get("method") == "Page.javascriptDialogOpening":
                self._send("Page.handleJavaScriptDialog", {"accept": False})
        return message

    def _send(self, method: str, params: Json) -> int:
        self._last_id += 1
        session = {} if method.startswith("Target.") else {"sessionId": self._session}
        self._commands.write(json.dumps({"id": self._last_id, "method": method, "params": params} | session).encode() + b"\0")
        self._commands.flush()
        return self._last_id

    def _call(self, method: str, **params: object) -> Any:
        id = self._send(method, params)
        while (reply := self._receive()).get("id") != id:
            pass
        result = reply.get("result", {})
        thrown = result.get("exceptionDetails", {}).get("exception", {}).get("description", "").partition("\n")[0]
        if why := reply.get("error", {}).get("message") or result.get("errorText") or thrown:
            raise ValueError("that host is not in the browser's grant, or does not exist" if why in UNRESOLVED else why)
        return result

    def _evaluate(self, script: str) -> Any:
        return self._call("Runtime.evaluate", expression=script, returnByValue=True, userGesture=True)["result"].get("value")

    def _settle(self, frame: str) -> None:
        # A form is submitted a moment after its click, and any request shows up by the answer to this.
        time.sleep(0.2)
        self._call("Page.getFrameTree")
        while frame in self._loading:
            self._receive()

    def use(self, tool: str, url: str, steps: list[Json], seconds: int = SECONDS) -> Json:
        self._deadline = time.monotonic() + seconds
        self._loading.clear()
        profile = self._call("Target.createBrowserContext")["browserContextId"]
        try:
            frame = self._call("Target.createTarget", url="about:blank", browserContextId=profile)["targetId"]
            self._session = self._call("Target.attachToTarget", targetId=frame, flatten=True)["sessionId"]
            self._call("Page.enable")
            self._call("Page.addScriptToEvaluateOnNewDocument", source=ONLINE)
            self._call("Page.navigate", url=url)
            self._settle(frame)
            for step in steps:
                self._evaluate(f"void {FOCUS}({json.dumps(step['selector'])})" + ("" if "text" in step else ".click()"))
                if "text" in step:
                    self._call("Input.insertText", text=step["text"])
                self._settle(frame)
            if tool == "screenshot":
                picture = self._call("Page.captureScreenshot", format="jpeg")["data"]
                return {"type": "image", "mimeType": "image/jpeg", "data": picture}
            return {"type": "text", "text": json.dumps(self._evaluate(PAGE), ensure_ascii=False)}
        except TimeoutError as error:
            # Chromium is started again only if it cannot close the page either.
            raise ValueError(error) from error
        finally:
            self._deadline = time.monotonic() + CLOSE_SECONDS
            self._call("Target.disposeBrowserContext", browserContextId=profile)


def describe(name: str) -> Json:
    description, properties = TOOLS[name]
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"name": name, "description": description, "inputSchema": schema}


def serve() -> None:
    browser: Browser | None
    browser = Browser()
    browser.use("read", "about:blank", [], START_SECONDS)
    for request in filter(lambda it: "id" in it, map(json.loads, sys.stdin)):
        result: Json = {}
        if request["method"] == "initialize":
            about = {"name": "browser", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        elif request["method"] == "tools/list":
            result = {"tools": [describe(name) for name in TOOLS]}
        elif request["method"] == "tools/call":
            tool, arguments = request["params"]["name"], request["params"]["arguments"]
            try:
                browser = browser or Browser()
                result = {"content": [browser.use(tool, arguments["url"], arguments.get("steps", []))]}
            except (OSError, ValueError) as error:
                result = {"content": [{"type": "text", "text": str(error)}], "isError": True}
                if browser and isinstance(error, OSError):
                    browser.close()
                    browser = None
        # A page's text can have half of a surrogate pair, which is no UTF-8.
        line = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}, ensure_ascii=False)
        print(line.encode(errors="replace").decode(), flush=True)


if __name__ == "__main__":
    serve()
