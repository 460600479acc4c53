"""A board at the far end of a pty. As with a real port, what it says while nobody has the port open is lost.

It answers each line with "got LINE". When the file `boot` appears in its folder, it prints a numbered banner and
removes the file. It makes the file `bootloader` if its port is closed at 1200 baud.

  uart     does no more
  arduino  is reset when DTR rises, and its bootloader then takes all input for a second
  tinyusb  says nothing while DTR is low
"""
import os, pathlib, select, sys, termios, time

kind, folder = sys.argv[1], pathlib.Path(sys.argv[2])
far, near = os.openpty()
(folder / "pty").symlink_to(os.ttyname(near))
os.close(near)
log = open(folder / "lines", "a+")
poller = select.poll()
poller.register(far, select.POLLIN)
dtr, was_open, deaf_until, boots, heard = False, False, 0, 0, b""


def say(text):
    if is_open and (dtr or kind != "tinyusb"):
        os.write(far, text + b"\r\n")


print("ready", flush=True)
while True:
    time.sleep(0.005)
    boot = (folder / "boot").exists()
    events = dict(poller.poll(0)).get(far, 0)
    is_open = not events & select.POLLHUP
    if was_open and not is_open:
        dtr = False
        if termios.tcgetattr(far)[5] == termios.B1200:
            (folder / "bootloader").touch()
    was_open = is_open
    (folder / "open").touch() if is_open else (folder / "open").unlink(missing_ok=True)
    for line in log.readlines():
        if kind == "arduino" and line[1] == "1" and not dtr:
            deaf_until = time.monotonic() + 1
        dtr = line[1] == "1"
    if events & select.POLLIN:
        data = os.read(far, 4096)
        if time.monotonic() > deaf_until:
            *lines, heard = (heard + data).split(b"\n")
            for line in lines:
                say(b"got " + line.strip())
    if boot:
        boots += 1
        say(b"banner %d" % boots)
        (folder / "boot").unlink()
