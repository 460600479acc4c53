#!/bin/sh
# For twister's --device-serial-pty, under `muster reserve`. Twister would take Muster's remarks for the board's output.
exec muster console --no-replay 2>/dev/null
