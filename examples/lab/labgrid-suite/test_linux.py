import pytest


@pytest.fixture(scope="session")
def shell(strategy):
    strategy.transition("shell")
    return strategy.shell


def test_boots_to_a_shell(shell):
    assert shell.run_check("uname -s") == ["Linux"]


def test_ssh_reaches_the_same_board(shell, target):
    shell.run_check("echo from the console >/tmp/note")
    assert target.get_driver("SSHDriver").run_check("cat /tmp/note") == ["from the console"]
