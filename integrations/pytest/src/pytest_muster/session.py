"""The `muster session` process, which holds the devices and does all the talking to the lab."""

import contextlib
import itertools
import json
import os
import shlex
import subprocess
import threading
from concurrent.futures import Future
from typing import Any

from .errors import ExpectTimeout, LabError, Released

# A failure's traceback ends at the line of the test.
__tracebackhide__ = True

ERRORS: dict[str, type[Exception]] = {
    "usage": ValueError,
    "unexpected": ExpectTimeout,
    "released": Released,
    "lab": LabError,
}
RELEASE_SECONDS = 30


class Session:
    """Sends requests as lines of JSON, from any thread. The process frees its devices when this one ends."""

    def __init__(self, arguments: list[str], stderr: int) -> None:
        command = shlex.split(os.environ.get("MUSTER_COMMAND") or "muster")
        try:
            # In a session of its own, it is spared Ctrl-C, so fixtures can still use the board as they are torn down.
            self._process = subprocess.Popen(
                [*command, "session", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise LabError(f"Cannot run {command[0]} ({error}). Put it on the PATH, or set MUSTER_COMMAND.") from None
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._input_lock = threading.Lock()
        self._granted: Future[dict[str, Any]] = Future()
        self._replies = {0: self._granted}
        self._last_error: dict[str, str] | None = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait_for_devices(self) -> Any:
        return _result_of(self._granted.result())

    def request(self, do: str, **fields: object) -> Any:
        """Waits for the result. A field that is None is left out."""
        reply: Future[dict[str, Any]] = Future()
        with self._lock:
            number = next(self._ids)
            if self._last_error:
                reply.set_result({"error": self._last_error})
            else:
                self._replies[number] = reply
        self._send(id=number, do=do, **fields)
        try:
            message = reply.result()
        except BaseException:
            # After Ctrl-C or pytest-timeout, the request must not get in the way of later ones.
            self._send(id=next(self._ids), do="cancel", request=number)
            raise
        return _result_of(message)

    def end(self, exit_code: int) -> None:
        """Frees the devices, and records the exit code with the reservation."""
        self._send(id=next(self._ids), do="end", exit_code=exit_code)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._reader.join(RELEASE_SECONDS)

    def _send(self, **fields: object) -> None:
        line = json.dumps({name: value for name, value in fields.items() if value is not None}, allow_nan=False)
        assert self._process.stdin
        # If the process has ended, the reader says why.
        with self._input_lock, contextlib.suppress(BrokenPipeError):
            if not self._process.stdin.closed:
                self._process.stdin.write(f"{line}\n".encode())
                self._process.stdin.flush()

    def _read(self) -> None:
        error = None
        assert self._process.stdout
        try:
            with self._process.stdout as lines:
                for message in map(json.loads, lines):
                    if "id" not in message:
                        error = message["error"]
                    elif reply := self._replies.pop(message["id"], None):
                        reply.set_result(message)
        except ValueError as cause:
            error = {"kind": "lab", "message": f"`muster session` printed something other than JSON: {cause}"}
            self._process.terminate()
        code = self._process.wait()
        ended = f"`muster session` exited with {code}. See what it printed above."
        with self._lock:
            self._last_error = error or {"kind": "usage" if code == 2 else "lab", "message": ended}
            for reply in self._replies.values():
                reply.set_result({"error": self._last_error})


def _result_of(message: dict[str, Any]) -> Any:
    if error := message.get("error"):
        raise ERRORS[error["kind"]](error["message"])
    return message["result"]
