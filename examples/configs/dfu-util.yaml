# An STM32 that is in its DFU bootloader, with dfu-util 0.11. The firmware is a raw binary.
# --path names the socket, so it still holds when the board enumerates again.
rules:
  - match: { vendor: 0483, product: df11 }
    labels: { board: stm32-dfu }

actions:
  - name: flash
    on: board=stm32-dfu
    run: [dfu-util, --path, "{usb_path}", --alt, 0, --dfuse-address, "0x08000000:leave", --download, "{files.firmware}"]
    files: { firmware: {} }
    timeout: 5m
