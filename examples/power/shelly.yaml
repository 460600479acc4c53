# A Shelly of generation 2 or later. Its user is always admin. Leave the credentials out if it has no password.
devices:
  - name: imx-1
    driver: none
    vars: { plug: 10.0.0.21, channel: 0, password: change-me }
    power:
      http:
        on: http://{vars.plug}/rpc/Switch.Set?id={vars.channel}&on=true
        off: http://{vars.plug}/rpc/Switch.Set?id={vars.channel}&on=false
        status: http://{vars.plug}/rpc/Switch.GetStatus?id={vars.channel}
        username: admin
        password: "{vars.password}"
      on_pattern: '"output": ?true'
      off_pattern: '"output": ?false'
