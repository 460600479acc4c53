# Written for a labgrid coordinator. Nothing in this folder knows of Muster.
targets:
  main:
    resources:
      RemotePlace:
        name: linux-board
    drivers:
      NetworkPowerDriver: {}
      SerialDriver:
        txdelay: 0.0
        timeout: 30.0
      ShellDriver:
        prompt: 'root@[\w-]+:[^ ]+ '
        login_prompt: " login: "
        login_timeout: 300
        username: root
      SSHDriver: {}
      ShellStrategy: {}
