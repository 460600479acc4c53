# Nordic kits with a J-Link on board, with nRF Util. The firmware is an Intel HEX file.
# Run `nrfutil install device` once, as the agent's user. That command and its logs are kept in ~/.nrfutil.
# USB pads a J-Link's serial number with zeros, which nrfutil does not show.
sandbox:
  write: [~/.nrfutil]

rules:
  - match: { vendor: 1366 }
    labels: { board: nrf52 }

actions:
  - name: flash
    on: board=nrf52
    run:
      - nrfutil
      - device
      - program
      - --serial-number
      - "{serial_unpadded}"
      - --firmware
      - "{files.firmware}"
      - --options
      - chip_erase_mode=ERASE_RANGES_TOUCHED_BY_FIRMWARE,verify=VERIFY_READ,reset=RESET_SYSTEM
    files: { firmware: {} }
    timeout: 5m
  - name: recover # erases the chip and lifts its readback protection
    on: board=nrf52
    run: [nrfutil, device, recover, --serial-number, "{serial_unpadded}"]
    timeout: 2m
    recovery: true
