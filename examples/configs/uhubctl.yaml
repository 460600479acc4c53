# Cuts the power of one port of a hub, also for a board that has dropped off the bus.
# Without --location and --ports, uhubctl switches every port. Check first that your hub switches each port by itself:
# on a Raspberry Pi's own hub, one port switches them all.
actions:
  - name: power-cycle
    on: usb_port # every discovered USB device
    run: [uhubctl, --location, "{hub}", --ports, "{hub_port}", --action, cycle, --delay, "{params.seconds}"]
    params:
      seconds: { type: integer, min: 1, max: 30, default: 2 }
    timeout: 1m
    recovery: true
