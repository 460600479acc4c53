# An STM32 that is in its DFU bootloader, with dfu-util 0.11. The firmware is a raw binary.
# --path names the socket, so it still holds when the board enumerates again.
# Many chips start their firmware without answering the request to leave, and dfu-util then exits with 74, as it does
# for a failed download. So that request is a command of its own.
rules:
  - match: { vendor: 0483, product: df11 }
    labels: { board: stm32-dfu }

actions:
  - name: flash
    on: board=stm32-dfu
    env: { SOCKET: "{usb_path}" }
    run:
      - sh
      - -c
      - |
        dfu-util --path "$SOCKET" --alt 0 --dfuse-address 0x08000000 --download "$MUSTER_FILE_FIRMWARE" || exit
        dfu-util --path "$SOCKET" --alt 0 --dfuse-address 0x08000000:leave || [ $? = 74 ]
    files: { firmware: {} }
    timeout: 5m
