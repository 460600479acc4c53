"""Run pytest on boards that Muster reserves. Tests ask for the fixture `dut`, or `duts` for several boards."""

from .dut import Address, Dut, Match, Power, RunResult
from .errors import ActionFailed, ExpectTimeout, LabError

__all__ = ["ActionFailed", "Address", "Dut", "ExpectTimeout", "LabError", "Match", "Power", "RunResult"]
