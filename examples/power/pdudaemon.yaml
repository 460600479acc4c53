# pdudaemon, with "listener": "http" in its config. `pdu` is a key of that config's "pdus".
# It cannot read an outlet's state, so `muster power status` says unknown.
devices:
  - name: imx-1
    driver: none
    vars: { daemon: "127.0.0.1:16421", pdu: rack-1, outlet: 3 }
    power:
      http:
        on: http://{vars.daemon}/power/control/on?hostname={vars.pdu}&port={vars.outlet}
        off: http://{vars.daemon}/power/control/off?hostname={vars.pdu}&port={vars.outlet}
