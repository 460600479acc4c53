# Tasmota takes its password in the URL. `Power` with no value reads the state.
devices:
  - name: imx-1
    driver: none
    vars: { plug: 10.0.0.22, relay: 1, password: change-me }
    power:
      http:
        on: http://{vars.plug}/cm?user=admin&password={vars.password}&cmnd=Power{vars.relay}%20On
        off: http://{vars.plug}/cm?user=admin&password={vars.password}&cmnd=Power{vars.relay}%20Off
        status: http://{vars.plug}/cm?user=admin&password={vars.password}&cmnd=Power{vars.relay}
      on_pattern: '"POWER\d*":"ON"'
      off_pattern: '"POWER\d*":"OFF"'
