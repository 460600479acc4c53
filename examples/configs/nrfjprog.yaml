# Nordic kits with a J-Link on board. The firmware is an Intel HEX file.
# USB pads a J-Link's serial number with zeros, which the number that --snr takes does not have.
rules:
  - match: { vendor: 1366 }
    labels: { board: nrf52 }

actions:
  - name: flash
    on: board=nrf52
    run: [nrfjprog, --snr, "{serial_unpadded}", --program, "{files.firmware}", --sectorerase, --verify, --reset]
    files: { firmware: {} }
    timeout: 5m
  - name: recover # erases the chip and lifts its readback protection
    on: board=nrf52
    run: [nrfjprog, --snr, "{serial_unpadded}", --recover]
    timeout: 2m
    recovery: true
