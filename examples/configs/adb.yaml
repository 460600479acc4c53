# Android devices. adb's server is shared between tasks, and outlives the one that starts it.
actions:
  - name: install
    on: kind=adb
    run: [adb, -s, "{serial}", install, -r, "{params.grant}", "{files.apk}"]
    files: { apk: {} }
    params:
      grant: { type: flag, arg: -g } # grant all runtime permissions
    timeout: 5m
  - name: reboot
    on: kind=adb
    run: [adb, -s, "{serial}", reboot]
    timeout: 1m
    recovery: true

hooks:
  - on: kind=adb
    health: [adb, -s, "{serial}", wait-for-device]
    timeout: 2m
