#!/bin/sh
# as-service.sh UNIT USER GROUP COMMAND... runs a command as systemd would under that unit's PrivateUsers and
# AmbientCapabilities: as a plain user, with one supplementary group. It needs root.
set -eu
unit=$1 user=$2 group=$3
shift 3
capabilities=-all
for name in $(sed -n 's/^AmbientCapabilities=//p' "$unit" | tr 'A-Z' 'a-z'); do capabilities=$capabilities,+${name#cap_}; done
set -- setpriv --reuid="$user" --regid="$user" --keep-groups --no-new-privs \
  --inh-caps="$capabilities" --ambient-caps="$capabilities" "$@"
if grep -qx PrivateUsers=yes "$unit"; then
  # Only a process outside the namespace may map root, and a map takes one write.
  (
    while [ "$(readlink /proc/$$/ns/user)" = "$(readlink /proc/self/ns/user)" ]; do sleep 0.01; done
    for map in uid_map gid_map; do env printf '0 0 1\n%s %s 1\n' "$user" "$user" > /proc/$$/$map; done
  ) &
  set -- unshare --user --keep-caps sh -c 'until grep -q . /proc/self/gid_map; do sleep 0.01; done; exec "$@"' sh "$@"
fi
exec setpriv --groups="$group" "$@"
