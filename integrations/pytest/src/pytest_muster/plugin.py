"""The options, and the fixtures `dut` and `duts`."""

import contextlib
import fcntl
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest

from .dut import Dut
from .errors import LabError, Released
from .reports import Reporter, Tally
from .session import Session

CANCELLED_EXIT_CODE = 130


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("muster", "boards reserved through Muster")
    group.addoption("--muster-on", metavar="TARGET", help="reserve a board for `dut`: a selector, or a name or id")
    group.addoption(
        "--muster-as",
        metavar="ROLE:TARGET",
        action="append",
        default=[],
        help="reserve a board for `duts[ROLE]`; repeat it to get all or none",
    )
    group.addoption(
        "--muster-args",
        metavar="FLAGS",
        default="",
        help="flags as for `muster reserve`, such as --muster-args='--start-within 30m --same-host'",
    )


def pytest_configure(config: pytest.Config) -> None:
    # pytest-embedded has a `dut` too, which is the one meant unless this plugin is asked for a board.
    if config.pluginmanager.has_plugin("pytest_embedded") and not _targets(config):
        return
    reporter = Reporter()
    config.pluginmanager.register(reporter, "muster-reporter")
    config.pluginmanager.register(Fixtures(config, reporter), "muster-fixtures")


def _targets(config: pytest.Config) -> list[str]:
    roles = [f"--as={role}" for role in config.getoption("muster_as")]
    target = config.getoption("muster_on")
    return roles if target is None else [*roles, "--", target]


class Fixtures:
    """Each process that runs tests reserves its boards when a test first needs them."""

    def __init__(self, config: pytest.Config, reporter: Reporter) -> None:
        self._reporter = reporter
        # Output is not captured at this point, so the reason for a long wait reaches the terminal.
        self._stderr = os.dup(2)
        config.add_cleanup(lambda: os.close(self._stderr))
        self._held = contextlib.ExitStack()
        self._exit_code = CANCELLED_EXIT_CODE
        self._own = False
        self._faults_checked = 0

    @pytest.fixture(scope="session")
    def dut(self, duts: dict[str, Dut]) -> Dut:
        """The board of --muster-on, or of the reservation that pytest runs in."""
        if len(duts) > 1:
            pytest.fail(f"There are several boards. Use `duts`, with one of: {', '.join(duts)}.", pytrace=False)
        return next(iter(duts.values()))

    @pytest.fixture(scope="session")
    def duts(self, pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Dut]:
        """The boards of --muster-as, by role. A board that has no role is `duts["dut"]`."""
        targets = _targets(pytestconfig)
        inherited = os.environ.get("MUSTER_RESERVATION")
        if not targets and not inherited:
            advice = "Give --muster-on TARGET or --muster-as ROLE:TARGET, or run pytest under `muster reserve`."
            pytest.fail(f"This test needs a board. {advice}", pytrace=False)
        arguments = shlex.split(pytestconfig.getoption("muster_args"))
        xdist_run = getattr(pytestconfig, "workerinput", {}).get("testrunuid")
        if xdist_run:
            arguments += ["--shared-id", xdist_run]
        session = Session([*arguments, *targets], self._stderr)
        self._held.callback(lambda: session.end(self._exit_code))
        try:
            granted = session.wait_for_devices()
        except ValueError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self._reporter.duts = [Dut(session, description) for description in granted["devices"]]
        self._own = granted["own"]
        if xdist_run and not self._own:
            self._held.enter_context(self._turn(tmp_path_factory.getbasetemp().parent / "muster.lock"))
        return {dut.role or "dut": dut for dut in self._reporter.duts}

    @contextlib.contextmanager
    def _turn(self, path: Path) -> Iterator[None]:
        """Workers that share one reservation use it one after another, and none sees the output of the last."""
        with path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if path.stat().st_size > 0:
                self._reporter.clear_consoles()
            print("used", file=lock, flush=True)
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Gives up boards that the lab has lost, so that `duts` reserves others."""
        tally = self._reporter.on_these_boards
        new_fault, self._faults_checked = len(tally.lab_faults) > self._faults_checked, len(tally.lab_faults)
        if not (new_fault and self._own and self._boards_are_lost()):
            return
        self._exit_code = tally.exit_code
        self._held.close()
        # Any fixture may have prepared the old board, as by flashing it, so all are set up again.
        with contextlib.suppress(Exception, pytest.fail.Exception):
            item.session._setupstate.teardown_exact(None)
        self._reporter.duts, self._reporter.on_these_boards = [], Tally()
        self._exit_code, self._own, self._faults_checked = CANCELLED_EXIT_CODE, False, 0

    def _boards_are_lost(self) -> bool:
        try:
            for dut in self._reporter.duts:
                dut._request("check")
        except LabError as fault:
            return not isinstance(fault, Released)
        return False

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        """Later than the fixtures' teardown, so that the last test's report can still read the console."""
        exit_code = self._reporter.on_these_boards.exit_code
        if exitstatus != pytest.ExitCode.INTERRUPTED or exit_code:
            self._exit_code = exit_code
        self._held.close()
