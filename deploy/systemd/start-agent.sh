#!/bin/sh
# Starts the service's agent in an installation that the install line made: the release on trial, or else the current one.
home=$1
shift
release=$home/trial
[ -e "$release" ] || release=$home/current
export MUSTER_SUPERVISOR=systemd
exec node "$release/dist/cli/main.js" "$@"
