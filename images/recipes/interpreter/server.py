"""What `e2b-code-interpreter` calls on port 49999. Each context is a Jupyter kernel."""

import json
import queue
import re
import select
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from jupyter_client.manager import KernelManager

Json = dict[str, Any]

PORT = 49999
HOME = str(Path.home())
MAX_BODY = 64 << 20
START_SECONDS = 240
# These two leave nothing among the user's variables.
FIND_HELPER = f"__import__('sys').path.append({str(Path(__file__).parent)!r})"
HELPER = "__import__('coppice_kernel')"
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def result(bundle: Json, is_main: bool) -> Json:
    line: Json = {"type": "result", "is_main_result": is_main, "extra": {}}
    for kind, value in bundle.items():
        if kind in FORMATS:
            line[FORMATS[kind]] = value
        elif kind.startswith("coppice/"):
            line[kind.removeprefix("coppice/")] = json.loads(value)
        else:
            line["extra"][kind] = value
    # E2B gives a string's value, without its quotes.
    text = line.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        line["text"] = text[1:-1]
    return line


def translate(kind: str, content: Json) -> Json | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind in ("execute_result", "display_data"):
        return result(content["data"], kind == "execute_result")
    if kind == "error":
        trace = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
        return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": trace}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    return None


class Context:
    def __init__(self, cwd: str) -> None:
        self.info = {"id": str(uuid.uuid4()), "language": "python", "cwd": cwd}
        # Held while a cell runs. The kernel's sockets take one thread at a time.
        self.turn = threading.Lock()
        self.start()

    def start(self) -> None:
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.manager = KernelManager(
            transport="ipc", ip=f"{self.folder.name}/socket", connection_file=f"{self.folder.name}/kernel.json"
        )
        self.manager.start_kernel(cwd=self.info["cwd"], extra_arguments=["--HistoryManager.hist_file=:memory:"])
        self.client = self.manager.client()
        self.client.start_channels(stdin=False, hb=False)
        self.client.wait_for_ready(timeout=START_SECONDS)
        self.client.execute(FIND_HELPER, silent=True, allow_stdin=False)

    def stop(self, again: bool) -> None:
        self.manager.signal_kernel(9)
        with self.turn:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            self.folder.cleanup()
            if again:
                self.start()

    def run(self, code: str, variables: Json, is_abandoned: Callable[[], bool]) -> Iterator[Json]:
        with self.turn:
            if not self.manager.is_alive():
                self.client.stop_channels()
                self.start()
            if is_abandoned():
                return
            self.client.execute(f"{HELPER}.enter({variables!r})", silent=True, allow_stdin=False, stop_on_error=False)
            cell = self.client.execute(code, allow_stdin=False, stop_on_error=False)
            has_begun = interrupted = False
            while True:
                if has_begun and not interrupted and is_abandoned():
                    self.manager.interrupt_kernel()
                    interrupted = True
                try:
                    message = self.client.get_iopub_msg(timeout=0.2)
                except queue.Empty:
                    if self.manager.is_alive():
                        continue
                    why = "The kernel was restarted or died, perhaps for lack of memory. Its variables are gone."
                    yield {"type": "error", "name": "KernelDied", "value": why, "traceback": ""}
                    return
                if message["parent_header"].get("msg_id") != cell:
                    continue
                if message["content"].get("execution_state") == "idle":
                    self.client.shell_channel.get_msgs()
                    return
                has_begun |= message["msg_type"] == "execute_input"
                if line := translate(message["msg_type"], message["content"]):
                    yield line


contexts: dict[str, Context] = {}
default: list[str] = []
choosing = threading.Lock()


def create(cwd: str) -> Context:
    if not Path(cwd).is_dir():
        raise Refusal(400, f"no directory {cwd}")
    context = Context(cwd)
    contexts[context.info["id"]] = context
    return context


def find(name: str | None) -> Context:
    if not name:
        with choosing:
            if not default or default[0] not in contexts:
                default[:] = [create(HOME).info["id"]]
            name = default[0]
    if name not in contexts:
        raise Refusal(404, f"Context {name} not found")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    """It speaks HTTP/1.0, so a reply ends with its connection."""

    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def begin(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()

    def reply(self, status: int, body: Any) -> None:
        self.begin(status)
        self.wfile.write(json.dumps(body).encode())

    def read_body(self) -> Json:
        length = int(self.headers.get("Content-Length", "0"))
        if not 0 <= length <= MAX_BODY:
            raise Refusal(413, f"the body is over the limit of {MAX_BODY >> 20} MiB")
        body: Json = json.loads(self.rfile.read(length) or "{}")
        if (body.get("language") or "python").lower() != "python":
            raise Refusal(400, f"this template runs only Python, not {body['language']}")
        return body

    def execute(self, body: Json) -> None:
        def is_abandoned() -> bool:
            return bool(select.select([self.connection], [], [], 0)[0])

        lines = find(body.get("context_id")).run(body["code"], body.get("env_vars") or {}, is_abandoned)
        self.begin(200)
        for line in lines:
            # The cell is followed to its end even so, or its output would hold up the next.
            try:
                self.wfile.write(json.dumps(line).encode() + b"\n")
            except OSError:
                continue

    def route(self, body: Json) -> None:
        match self.command, *self.path.strip("/").split("/"):
            case "GET", "health":
                self.reply(200, "OK")
            case "POST", "execute":
                self.execute(body)
            case "GET", "contexts":
                self.reply(200, [context.info for context in list(contexts.values())])
            case "POST", "contexts":
                self.reply(200, create(str(Path(HOME, body.get("cwd") or ""))).info)
            case "POST", "contexts", name, "restart":
                find(name).stop(again=True)
                self.reply(200, None)
            case "DELETE", "contexts", name:
                contexts.pop(find(name).info["id"]).stop(again=False)
                self.reply(200, None)
            case _:
                raise Refusal(404, "no such route")

    def answer(self) -> None:
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.reply(refusal.status, str(refusal))
        except (AttributeError, KeyError, ValueError) as error:
            self.reply(400, f"the request is malformed: {error!r}")

    do_GET = do_POST = do_DELETE = answer


if __name__ == "__main__":
    # The first cell is slow, so it is run before the template's snapshot is taken.
    list(find(None).run("", {"COPPICE_WARM_UP": "1"}, lambda: False))
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
