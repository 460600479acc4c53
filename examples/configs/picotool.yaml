# A Raspberry Pi Pico in a fixed socket. The firmware is a UF2 or ELF file that keeps the SDK's USB stdio.
# RP2040 boot ROMs share one serial number, so picotool is pinned by bus and address. The address changes when the
# board enters its boot ROM, so a hook does that first, and the action gets the new address.
devices:
  - name: pico-1
    match: { usb_port: 2.4 }
    labels: { board: pico }

hooks:
  - on: board=pico
    env: { BUS: "{bus}", ADDRESS: "{address}", PRODUCT: "{product}" }
    before:
      - sh
      - -c
      - |
        [ "$MUSTER_ACTION" = flash ] || exit 0
        case $PRODUCT in 0003 | 000f) exit 0 ;; esac
        picotool reboot -u -f --bus "$BUS" --address "$ADDRESS" && sleep 2

actions:
  - name: flash
    on: board=pico
    run: [picotool, load, -v, -x, "{files.firmware}", --bus, "{bus}", --address, "{address}"]
    files: { firmware: {} }
    timeout: 2m
