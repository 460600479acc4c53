#!/usr/bin/env bash
# Fetches the programs that check this folder's files into the cache, on Debian 12 with micromamba. The Debian
# packages are unpacked and not installed, since they would start services and change how this machine boots.
set -euo pipefail
folder=${XDG_CACHE_HOME:-$HOME/.cache}/muster-checkers
conda=(actionlint docker-compose mypy pytest ruff shellcheck)
debian=(
  prometheus udev cloud-init
  python3-{attr,certifi,chardet,charset-normalizer,configobj,idna,jinja2,json-pointer,jsonpatch,jsonschema}
  python3-{markupsafe,netifaces,pyrsistent,requests,six,urllib3,yaml}
)

wanted="${conda[*]} ${debian[*]}"
[[ $(cat "$folder/contents" 2>/dev/null) != "$wanted" ]] || exit 0
mkdir -p "$folder"
cd "$folder"
rm -rf conda debian contents
micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels --channel conda-forge "${conda[@]}"
apt-get update -qq
apt-get download -qq -o APT::Sandbox::User=root "${debian[@]}"
for package in ./*.deb; do dpkg --extract "$package" debian && rm "$package"; done
echo "$wanted" >contents
