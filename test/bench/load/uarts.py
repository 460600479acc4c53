"""Boards at the far ends of ptys, for the console benchmark: uarts.py COUNT BYTES_A_SECOND SECONDS SOURCE.

It prints the ptys' paths. The first echoes. After a line on standard input, each of the others sends SOURCE at the
given rate. Like a UART, it drops what the pty will not take, and at the end it prints how much that was.
"""

import json, os, sys, threading, time, tty

count, rate, seconds = map(int, sys.argv[1:4])
with open(sys.argv[4], "rb") as source:
    data = source.read(rate * seconds)
# A full-speed USB adapter hands over what it has every few milliseconds.
TICK = 0.004

ptys = [os.openpty() for _ in range(count + 1)]
for _, port in ptys:
    tty.setraw(port)
(echoing, _), *talking = ptys


def echo():
    while True:
        os.write(echoing, os.read(echoing, 4096))


threading.Thread(target=echo, daemon=True).start()
print(json.dumps([os.ttyname(port) for _, port in ptys]), flush=True)

for board, _ in talking:
    os.set_blocking(board, False)
sys.stdin.readline()
start, sent, dropped = time.monotonic(), 0, 0
while sent < len(data):
    time.sleep(TICK)
    # If this process was held up, it catches up in steps that a UART could also have made.
    due = min(int((time.monotonic() - start) * rate), sent + 2048, len(data))
    for board, _ in talking:
        try:
            dropped += due - sent - os.write(board, data[sent:due])
        except BlockingIOError:
            dropped += due - sent
    sent = due
print(f"dropped {dropped} in {time.monotonic() - start:.3f} s", flush=True)
sys.stdin.readline()
