#cloud-config
# Joins a new Debian 13 machine to the fleet. envsubst fills in the two variables: see docs/deploy.md.
package_update: true
packages: [git, nodejs, npm]
write_files:
  - path: /etc/muster/muster-join.txt
    permissions: "0600"
    content: |
      ${JOIN_STRING}
runcmd:
  - |
    set -e
    export HOME=/root
    (cd "$(mktemp -d)" && npm pack --quiet "git+${REPOSITORY_URL}" && npm install --global --ignore-scripts ./muster-*.tgz)
    muster agent install
