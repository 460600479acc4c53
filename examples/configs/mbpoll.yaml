# Modbus RTU units behind an RS-485 adapter, at 19200 baud with even parity. Registers count from 1.
devices:
  - name: modbus-1
    match: { vendor: 0403, serial: FT4KX1 }
    labels: { bus: modbus }

actions:
  - name: read-registers
    on: bus=modbus
    run:
      [
        mbpoll,
        -m,
        rtu,
        -b,
        19200,
        -P,
        even,
        -a,
        "{params.unit}",
        -r,
        "{params.register}",
        -c,
        "{params.count}",
        -1,
        "{tty}",
      ]
    params:
      unit: &unit { type: integer, min: 1, max: 247, default: 1 }
      register: &register { type: integer, min: 1, max: 65536 }
      count: { type: integer, min: 1, max: 125, default: 1 }
    timeout: 30s
  - name: write-register
    on: bus=modbus
    run:
      [
        mbpoll,
        -m,
        rtu,
        -b,
        19200,
        -P,
        even,
        -a,
        "{params.unit}",
        -r,
        "{params.register}",
        -1,
        "{tty}",
        "{params.value}",
      ]
    params:
      unit: *unit
      register: *register
      value: { type: integer, max: 65535 }
    timeout: 30s
