"""A reserved board, as a test sees it."""

import base64
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import serial

from .errors import ActionFailed, ExpectTimeout, LabError
from .session import Session

# A failure's traceback ends at the line of the test.
__tracebackhide__ = True

PowerState = Literal["on", "off", "unknown"]
Path = str | os.PathLike[str]


class Address(NamedTuple):
    """A port of this machine that leads to the board. `socket.create_connection` takes it as it is."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class RunResult:
    task_id: str | None
    """None if the server refused the parameters."""
    exit_code: int
    """As for `muster run`: 124 if it ran out of time, and 126 if its parameters were refused."""
    stdout: str
    stderr: str
    output: Any
    """The action's structured result, if it gave one."""


@dataclass(frozen=True)
class Match:
    """`match[0]` is the text that matched. A group is read by its number or its name."""

    before: str
    """The output between the start of the search and the match."""
    _groups: Mapping[int | str, str | None]

    def __getitem__(self, group: int | str) -> Any:
        return self._groups[group]

    def group(self, group: int | str = 0) -> Any:
        return self[group]


class Power:
    """The board's power switch. Each call returns the state afterwards."""

    def __init__(self, switch: Callable[[str], PowerState]) -> None:
        self._switch = switch

    def on(self) -> PowerState:
        return self._switch("on")

    def off(self) -> PowerState:
        return self._switch("off")

    def cycle(self) -> PowerState:
        return self._switch("cycle")

    def status(self) -> PowerState:
        return self._switch("status")


class Dut:
    """The device under test. Any call raises LabError if the lab is at fault. Times are in seconds."""

    def __init__(self, session: Session, description: Mapping[str, Any]) -> None:
        self._session = session
        self._used = False
        """Since the last test ended."""
        self.role: str | None = description.get("role")
        self.name: str = description["name"]
        self.id: str = description["device_id"]
        self.host_id: str = description["host_id"]
        self.labels: dict[str, str] = description["labels"]
        self.reservation: str = description["reservation"]
        self.power = Power(lambda command: self._request("power", command=command))

    def __repr__(self) -> str:
        return f"<Dut {self}>"

    def __str__(self) -> str:
        return f"{f'{self.role}: ' if self.role else ''}{self.name} ({self.id})"

    def run(
        self,
        action: str,
        *,
        params: Mapping[str, object] | None = None,
        files: Mapping[str, Path] | None = None,
        out: Path | None = None,
        timeout: float | None = None,
        check: bool = True,
    ) -> RunResult:
        """Runs one of the host's actions, and saves its files in `out`. With `check`, a failure is ActionFailed."""
        ran = self._request(
            "run",
            action=action,
            params=dict(params or {}),
            files={name: os.path.abspath(path) for name, path in (files or {}).items()},
            out=out and os.path.abspath(out),
            timeout_ms=None if timeout is None else round(timeout * 1000),
        )
        sys.stdout.write(ran["stdout"])
        sys.stderr.write(ran["stderr"])
        if check and ran["exit_code"] != 0:
            raise ActionFailed(f"{self}: {ran['message']}")
        return RunResult(ran["task_id"], ran["exit_code"], ran["stdout"], ran["stderr"], ran.get("output"))

    def write(self, data: str | bytes) -> None:
        """Sends exactly this to the console, with no line ending added."""
        self._request("write", base64=base64.b64encode(data.encode() if isinstance(data, str) else data).decode())

    def expect(self, wanted: str | re.Pattern[str], timeout: float = 30) -> Match:
        """Waits for literal text or a compiled pattern, after the last match, action and test. Raises ExpectTimeout."""
        pattern, flags = (wanted, None) if isinstance(wanted, str) else _as_javascript(wanted)
        found = self._request("expect", pattern=pattern, regex_flags=flags, timeout_ms=round(timeout * 1000))
        return Match(found["before"], {**dict(enumerate(found["groups"])), **found["named"]})

    def service(self, name: str) -> Address:
        """A local address for one of the board's TCP services, until the session ends."""
        return Address(**self._request("service", name=name))

    @property
    def console(self) -> str:
        """What the board has printed during this test, as a terminal shows it."""
        return str(self._request("console"))

    @property
    def serial_url(self) -> str:
        """An rfc2217:// URL for the console, for tools such as esptool."""
        return str(self._request("serial")["url"])

    def open_serial(self, timeout: float | None = 30) -> serial.SerialBase:
        """Opens the console with pyserial, at its present settings, for binary data, DTR, RTS and the baud rate."""
        port = self._request("serial")
        return serial.serial_for_url(
            f"{port['url']}?timeout=30",
            baudrate=port["baud"],
            bytesize=port["data_bits"],
            parity=port["parity"][0].upper(),
            stopbits=port["stop_bits"],
            rtscts=port["flow_control"] == "rtscts",
            xonxoff=port["flow_control"] == "xonxoff",
            timeout=timeout,
        )

    def _request(self, do: str, **fields: object) -> Any:
        self._used = do != "clear"
        try:
            return self._session.request(do, role=self.role, **fields)
        except (LabError, ExpectTimeout) as error:
            raise type(error)(f"{self}: {error.args[0]}") from None


def _as_javascript(pattern: re.Pattern[str]) -> tuple[str, str]:
    """The source and flags of the same pattern for `muster`, which does the matching."""
    if not isinstance(pattern, re.Pattern) or not isinstance(pattern.pattern, str):
        raise TypeError("expect takes text, or a pattern compiled from text. For binary data, use open_serial().")

    def translate(token: re.Match[str]) -> str:
        if token[0] in (r"\A", r"\Z", r"\z", r"\a", r"\N", r"\U", "{,"):
            raise ValueError(f"expect does not support {token[0]} in a pattern.")
        return rf"\k<{token[1]}>" if token[1] else {"(?P<": "(?<"}.get(token[0], token[0])

    if pattern.flags & re.VERBOSE:
        raise ValueError("expect does not support re.VERBOSE.")
    source = re.sub(r"\\.|\{,|\(\?P<|\(\?P=(\w+)\)", translate, re.sub(r"^\(\?[aimsu]+\)", "", pattern.pattern))
    return source, "m" + "i" * bool(pattern.flags & re.IGNORECASE) + "s" * bool(pattern.flags & re.DOTALL)
