# An STM32F4 behind an ST-Link, with OpenOCD 0.12. The firmware is an ELF or Intel HEX file.
# It is pinned by its socket, since the serial number of an ST-Link/V2 may be binary, cut short, or shared by clones.
# OpenOCD runs what follows -c as Tcl, so values reach it as variables, which it never takes for code.
# Its three TCP ports are turned off, so that several boards can be flashed at once.
rules:
  - match: { vendor: 0483, kind: probe }
    labels: { board: stm32f4 }

actions:
  - name: flash
    on: board=stm32f4
    env: { PROBE_SOCKET: "{usb_path}" }
    run:
      - openocd
      - -f
      - interface/stlink.cfg
      - -c
      - adapter usb location $::env(PROBE_SOCKET)
      - -c
      - gdb_port disabled; tcl_port disabled; telnet_port disabled
      - -f
      - target/stm32f4x.cfg
      - -c
      - program $::env(MUSTER_FILE_FIRMWARE) verify reset exit
    files: { firmware: {} }
    timeout: 5m
