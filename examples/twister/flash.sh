#!/bin/sh
# For twister's --flash-command, under `muster reserve`. The reservation says which board, so --board-id is ignored.
while [ $# -gt 0 ] && [ "$1" != --build-dir ]; do shift; done
exec muster run flash --file "firmware=${2:?Give --build-dir}/zephyr/zephyr.hex"
