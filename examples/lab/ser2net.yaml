# The lab's terminal server. Each port takes two clients: the agent, and one that discards (see terminal-server.js).
default:
  name: max-connections
  value: 2

connection: &linux-1
  accepter: telnet(rfc2217),tcp,127.0.10.3,7001
  connector: serialdev,./linux-1,115200n81,local,nobreak
connection: &linux-2
  accepter: telnet(rfc2217),tcp,127.0.10.3,7002
  connector: serialdev,./linux-2,115200n81,local,nobreak
connection: &mcu-1
  accepter: tcp,127.0.10.3,7003
  connector: serialdev,./mcu-1,115200n81,local,nobreak
connection: &mcu-2
  accepter: tcp,127.0.10.3,7004
  connector: serialdev,./mcu-2,115200n81,local,nobreak
