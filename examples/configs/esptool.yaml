# ESP32 boards, with esptool 5. For esptool 4, write esptool.py, write_flash and erase_flash.
# Without --port, esptool tries every serial port in turn.
rules:
  - match: { vendor: 303a } # add a rule for each UART bridge that has an ESP32 behind it
    labels: { board: esp32 }

actions:
  - name: flash
    on: board=esp32
    run: [esptool, --port, "{tty_url}", --baud, "{params.baud}", write-flash, "{params.offset}", "{files.firmware}"]
    files: { firmware: {} }
    params:
      offset: { type: integer, default: 0x10000 } # 0 for a merged image
      baud: { type: integer, min: 9600, max: 2000000, default: 460800 }
    timeout: 5m
  - name: erase
    on: board=esp32
    run: [esptool, --port, "{tty_url}", erase-flash]
    timeout: 5m
    recovery: true
  - { name: serial, on: board=esp32, builtin: serial }
