#!/bin/sh
# Builds the boards' images into the folder $1. It needs no root, and uses the network only the first time.
set -eu
source=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
images=$(cd "$1" && pwd)
# Labs that start together take turns, and each image is replaced whole.
exec 9>"$images/lock"
flock 9
work=$images/work
rm -rf "$work"
mkdir "$work"
cd "$work"

# This machine's Debian mirror, with package lists of their own, so the system's are left alone.
armhf() {
  program=$1
  shift
  "$program" -o APT::Architecture=armhf -o APT::Architectures=armhf -o APT::Sandbox::User="$(id -un)" \
    -o Acquire::Languages=none -o Acquire::Retries=3 -o Dir::Cache="$work/apt" -o Dir::State="$work/apt" \
    -o Dir::State::status=/dev/null "$@"
}

if [ ! -d "$images/debian" ]; then
  echo "Downloading Debian's kernel, BusyBox and Dropbear for 32-bit Arm (about 60 MB, once)."
  mkdir -p apt/lists/partial debian
  # A source that has nothing for armhf may fail. That matters only if the download fails too.
  armhf apt-get -qq update || true
  kernel=$(armhf apt-cache depends linux-image-armmp | awk '$1 == "Depends:" { print $2; exit }')
  armhf apt-get -qq download "${kernel:-linux-image-armmp}" busybox-static dropbear-bin openssh-sftp-server \
    libc6 libcrypt1 libgcc-s1 libgmp10 libtomcrypt1 libtommath1 zlib1g
  for package in *.deb; do dpkg-deb --extract "$package" all; done
  mv all/boot/vmlinuz-* debian/vmlinuz
  mkdir -p debian/root/bin debian/root/lib/modules debian/root/usr/lib
  for module in virtio_mmio failover net_failover virtio_net; do
    mv "$(find all -name "$module.ko")" debian/root/lib/modules
  done
  mv all/bin/busybox all/usr/sbin/dropbear debian/root/bin
  mv all/usr/lib/openssh/sftp-server debian/root/usr/lib
  for library in ld-linux-armhf.so.3 libc.so.6 libcrypt.so.1 libgcc_s.so.1 libgmp.so.10 libtomcrypt.so.1 \
    libtommath.so.1 libz.so.1; do
    cp "$(find all -path "*/arm-linux-gnueabihf/$library")" debian/root/lib
  done
  mv debian "$images"
fi

# The Linux boards. Each keeps its SSH host key from one boot to the next.
mkdir -p "$images/keys"
for board in linux-1 linux-2; do
  [ -f "$images/keys/$board" ] || dropbearkey -t ed25519 -f "$images/keys/$board" >/dev/null 2>&1
done
cp -R "$images/debian/root" root
cp -R "$images/keys" root/keys
install -m 755 "$source/linux/init" root/init
(cd root && find . | cpio --create --format=newc --owner=0:0 --quiet) >initrd
mkenvimage -s 0x40000 -o u-boot-env.img "$source/linux/u-boot.env"
truncate --size=64M u-boot-env.img

# The Cortex-M boards.
arm-none-eabi-as -g -o firmware.o "$source/firmware/firmware.s"
arm-none-eabi-ld -Ttext=0 -Tbss=0x20000000 --entry=reset -o firmware.elf firmware.o

mv initrd u-boot-env.img firmware.elf "$images"
rm -rf "$work"
