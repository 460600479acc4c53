"""Power drivers for `muster reserve --labgrid`, whose environment file imports this by its path.

Each of labgrid's power drivers, and of the suite's own, gets a replacement with `Muster` before its name. That counts
as a subclass of the original, so a suite can still ask for the driver, or bind to it, by the class in its own file.
"""

import shlex
import subprocess

import attr
from labgrid.driver import Driver, ExternalPowerDriver
from labgrid.factory import target_factory
from labgrid.protocol import PowerProtocol

PREFIX = "Muster"


@attr.s(eq=False)
class CommandPowerDriver(ExternalPowerDriver):
    cmd_get = attr.ib(kw_only=True)

    @Driver.check_active
    def get(self) -> bool:
        state = subprocess.check_output(shlex.split(self.cmd_get), text=True).strip()
        if state not in ("on", "off"):
            raise RuntimeError("The board's power switch cannot tell its state. See `power` in its host's config.")
        return state == "on"


# labgrid runs this file again for each Environment that a suite makes.
for name, original in list(target_factory.drivers.items()):
    replaced = name.startswith(PREFIX) or PREFIX + name in target_factory.drivers
    if issubclass(original, PowerProtocol) and not replaced:
        original.register(target_factory.reg_driver(type(PREFIX + name, (CommandPowerDriver,), {})))
