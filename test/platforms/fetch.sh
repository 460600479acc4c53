#!/usr/bin/env bash
# fetch.sh PLATFORM builds a platform for the tests, once, and prints its folder. It needs root on Debian.
set -euo pipefail
platform=$1
cache=${XDG_CACHE_HOME:-$HOME/.cache}/muster-platforms
folder=$cache/$platform

node24() {
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge nodejs=24
}

# Debian 13's Node for another processor, and a `node` that runs it under QEMU.
arm() {
  mmdebstrap --quiet --variant=extract --architectures="$platform" --include=nodejs trixie root
  ln -sfn usr/lib root/lib
  # Unpacked, not installed: the package would register QEMU with the kernel.
  apt-get download -qq qemu-user-static
  dpkg-deb --extract qemu-user-static*.deb qemu
  cp "qemu/usr/bin/qemu-$1-static" emulator
  rm -r qemu qemu-user-static*.deb
  mkdir bin
  printf '#!/bin/sh\nexec %q -L %q -0 %q %q "$@"\n' "$folder"/{emulator,root,bin/node,root/usr/bin/node} >bin/node
  chmod +x bin/node
}

# A disk with Debian 13 as a new host has it: systemd, udev, curl and Debian's own Node, but no npm.
guest() {
  mmdebstrap --quiet --variant=apt --architectures=amd64 \
    --include=systemd-sysv,udev,dbus,kmod,nodejs,curl,dropbear,sudo,linux-image-amd64,tiny-initramfs trixie root
  ssh-keygen -q -t ed25519 -N '' -C test -f key
  install -D -m 600 key.pub root/root/.ssh/authorized_keys
  printf '[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\n' >root/etc/systemd/network/wired.network
  systemctl --quiet --root=root enable systemd-networkd
  echo guest >root/etc/hostname
  local kernel
  kernel=$(basename root/usr/lib/modules/*)
  chroot root mktirfs -o /initrd --include-modules=virtio_pci,virtio_blk,ext4,crc32c_generic -m no -M no "$kernel"
  mv root/initrd initrd
  cp "root/boot/vmlinuz-$kernel" kernel
  mke2fs -q -t ext4 -d root disk.img 2G
  rm -r root
}

mkdir -p "$cache"
exec 9>"$folder.lock"
flock 9
if [[ ! -e $folder.done ]]; then
  rm -rf "$folder"
  [[ $platform == node24 ]] || { mkdir "$folder" && cd "$folder"; }
  case $platform in
    arm64) arm aarch64 ;;
    armhf) arm arm ;;
    *) "$platform" ;;
  esac >&2
  touch "$folder.done"
fi
echo "$folder"
