# The example lab's host. For a real lab, change the addresses, the PDU's URLs and the `gdb` action.
devices:
  - name: linux-1
    labels: { board: linux }
    path: rfc2217://127.0.10.3:7001
    vars: { outlet: 1, ip: 127.0.10.11 }
    power: &pdu
      http:
        on: "http://127.0.10.2:2080/outlets/{vars.outlet}/on"
        off: "http://127.0.10.2:2080/outlets/{vars.outlet}/off"
        status: "http://127.0.10.2:2080/outlets/{vars.outlet}"
        method: POST
        username: admin
        password: example
      on_pattern: ^on
      off_time: 1s
    services: &linux
      ssh: "{vars.ip}:2022"
      web: "{vars.ip}:2080"

  - name: linux-2
    labels: { board: linux }
    path: rfc2217://127.0.10.3:7002
    vars: { outlet: 2, ip: 127.0.10.12 }
    power: *pdu
    services: *linux

  - name: mcu-1
    labels: { board: cortex-m3 }
    path: socket://127.0.10.3:7003
    vars: { outlet: 3, probe: 127.0.10.21 }
    power: *pdu

  - name: mcu-2
    labels: { board: cortex-m3 }
    path: socket://127.0.10.3:7004
    vars: { outlet: 4, probe: 127.0.10.22 }
    power: *pdu

actions:
  - { name: reserve, builtin: reserve }
  - { name: serial, builtin: serial }

  # These boards' probes are on the network. With a probe on USB, this would run OpenOCD.
  - name: gdb
    on: board=cortex-m3
    forward: auto
    run: [socat, "TCP-LISTEN:{forward},bind=127.0.0.1,nodelay,fork", "TCP:{vars.probe}:2331,nodelay"]
