"""Puts the boards and their consoles in the reports, and keeps the lab's faults apart from failed tests."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from .dut import Dut
from .errors import ExpectTimeout, LabError

LAB_FAULT_EXIT_CODE = 125


@dataclass
class Tally:
    failures: int = 0
    lab_faults: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """As for `muster run`, 125 means that only the lab has failed."""
        return 1 if self.failures else LAB_FAULT_EXIT_CODE if self.lab_faults else 0


class Reporter:
    """Runs in each process. Under xdist, the controller has no boards, and sees every worker's reports."""

    def __init__(self) -> None:
        self.duts: list[Dut] = []
        self.on_these_boards = Tally()
        self._in_all = Tally()

    def clear_consoles(self) -> None:
        for dut in self.duts:
            with contextlib.suppress(LabError):
                dut._request("clear")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        # A test can also get a board while it runs, as by `request.getfixturevalue`.
        has_boards = "duts" in getattr(item, "fixturenames", ()) or any(dut._used for dut in self.duts)
        duts = self.duts if has_boards else []
        if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            if fault := _lab_fault(call.excinfo.value, duts):
                _make_error(report, fault, item.repr_failure(call.excinfo) if self.duts else "")
            if report.failed:
                _add_consoles(report, duts)
        if call.when == "teardown" and duts:
            for dut in duts:
                prefix = f"muster_{dut.role}" if dut.role else "muster"
                facts = {"device": dut.name, "device_id": dut.id, "reservation": dut.reservation}
                report.user_properties += [(f"{prefix}_{name}", value) for name, value in facts.items()]
            self.clear_consoles()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for tally in self._in_all, self.on_these_boards:
            if fault := getattr(report, "muster_lab_fault", None):
                tally.lab_faults.append(fault)
            elif report.failed:
                tally.failures += 1

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._in_all.failures += report.failed

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._in_all.lab_faults:
            terminalreporter.section("errors of the lab, not of the tests", red=True)
            for fault in dict.fromkeys(self._in_all.lab_faults):
                terminalreporter.line(fault)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and self._in_all.exit_code == LAB_FAULT_EXIT_CODE:
            session.exitstatus = LAB_FAULT_EXIT_CODE


def _lab_fault(error: BaseException, duts: list[Dut]) -> str | None:
    """A test can meet a broken lab in any form, such as a refused connection, so the lab is checked after each."""
    if isinstance(error, LabError):
        return str(error)
    try:
        # An expect that times out has checked its own board.
        for dut in [] if isinstance(error, ExpectTimeout) and len(duts) == 1 else duts:
            dut._request("check")
    except LabError as fault:
        return str(fault)
    return None


def _make_error(report: pytest.TestReport, fault: str, traceback: Any) -> None:
    """pytest and its JUnit writer count a failure as an error only if it is outside the call."""
    report.outcome = "failed"
    report.when = "teardown" if report.when == "teardown" else "setup"
    vars(report).pop("wasxfail", None)
    vars(report)["muster_lab_fault"] = fault
    if crash := getattr(traceback, "reprcrash", None):
        if "Lab fault: " not in crash.message:
            traceback.addsection("Not a failure of the test", fault)
        crash.message = fault
        report.longrepr = traceback
    else:
        report.longrepr = f"{fault}\n{traceback}".strip()


def _add_consoles(report: pytest.TestReport, duts: list[Dut]) -> None:
    """They join the failure's own text, since JUnit leaves captured output out unless it is configured otherwise."""
    for dut in duts:
        try:
            text = dut.console.rstrip("\n") or "(no output)"
        except LabError:
            text = f"(unavailable: try `muster tasks download {dut.reservation}`)"
        title = f"Console of {dut}, in {dut.reservation}"
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section(title, text)
        else:
            report.longrepr = f"{report.longrepr}\n{title}\n{text}"
