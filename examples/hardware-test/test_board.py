# With `npm start` running in another terminal: pytest --muster-on board=simulated examples/hardware-test
import re


def test_boots_new_firmware_and_answers(dut):
    dut.run("flash", files={"firmware": __file__})
    dut.expect("boot: ok")
    dut.write("ping 42\n")
    assert dut.expect(re.compile(r"ping (\d+)\n"))[1] == "42"
