# shellcheck shell=sh disable=SC2016,SC2154
# The install line runs this once it has checked its digest, with $server set to the address that it came from.
# The build and the server fill in the words between @ signs.

fail() {
  printf 'muster: %s\n' "$1" >&2
  exit 1
}
has() { command -v "$1" >/dev/null; }

if ! node -e 'var v = process.versions.node.split("."); process.exit(v[0] * 1000 + +v[1] >= 20019 ? 0 : 1)'; then
  if has apt-get; then
    # Debian 13 is the first whose own Node will do.
    advice='curl -fsSL https://deb.nodesource.com/setup_22.x | sudo bash - && sudo apt-get install -y nodejs'
  elif has dnf; then
    advice='curl -fsSL https://rpm.nodesource.com/setup_22.x | sudo bash - && sudo dnf install -y nodejs'
  elif has apk; then
    advice='apk add --upgrade nodejs'
  elif has brew; then
    advice='brew install node'
  else
    advice='nvm install 22'
  fi
  fail "Muster needs Node 20.19 or later, and this is $(node --version). No token was spent. Install it with this, and run the line again:
  $advice"
fi

unpack='@UNPACK@'

# The archive is trusted for its digest, so the connection need not be.
release=$(
  curl --fail --silent --show-error --insecure --connect-timeout 15 --speed-time 60 --speed-limit 1 \
    "https://$server/install/@SHA256@/archive" | node -e "$unpack" @SHA256@
) || exit 1
exec node "$release/dist/cli/main.js" agent setup
