"""What a device's methods raise. A mistake in a call's arguments is a ValueError."""


class LabError(Exception):
    """The lab or Muster is at fault, so the test says nothing about the board. It is reported as an error."""

    def __str__(self) -> str:
        return f"Lab fault: {super().__str__()}"


class Released(LabError):
    """Somebody ended the reservation, or its time ran out."""


class ExpectTimeout(AssertionError):
    """The lab worked, and the board did not print what was expected."""


class ActionFailed(AssertionError):
    """An action failed, ran out of time, or was refused its parameters."""
