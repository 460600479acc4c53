#!/bin/sh
# Gives one flashed unit a token of its own. Usage: stamp.sh BATCH BOOT_FOLDER
# BATCH has one join string a line, as from `muster token create --count`. It is only read: BATCH.issued
# records each line that has been handed out, with the time.
set -eu
umask 077

fail() {
  echo "stamp.sh: $1" >&2
  exit 1
}

[ $# -eq 2 ] || fail "Give the batch's file, and the folder where the unit's boot partition is mounted."
batch=$1 boot=$2
[ -r "$batch" ] || fail "Cannot read $batch. Make it with: muster token create --count NUMBER"
[ -d "$boot" ] && [ -w "$boot" ] || fail "Cannot write to $boot. Mount the unit's boot partition there."
mountpoint -q "$boot" || [ -n "$(ls -A "$boot")" ] || fail "$boot is empty. Mount the unit's boot partition there."
[ ! -e "$boot/muster-join.txt" ] || fail "$boot already has a muster-join.txt. Delete it to give this unit another."

# Stations that share a batch take turns.
exec 9>>"$batch.issued"
flock 9

# The lines are recorded whole, so that a batch that is sorted, added to or saved anew never gives one out twice.
entry=$(
  case $(od -An -tx1 -N2 "$batch") in
    " ff fe" | " fe ff") iconv -f UTF-16 -t UTF-8 "$batch" ;;
    *) cat "$batch" ;;
  esac | tr '\r' '\n' | ledger="$batch.issued" LC_ALL=C awk '
    BEGIN { while ((getline < ENVIRON["ledger"]) > 0) issued[$2] }
    { gsub(/\357\273\277|"/, ""); sub(/^[,; \t]+/, ""); sub(/[,;][^\/]*$/, "", $1) }
    $1 == "" || $1 ~ /^#/ || $1 in issued { next }
    { print $1; exit }'
)
[ -n "$entry" ] || fail "Every line of $batch has been handed out. Make another batch."
printf '%s\n' "$entry" | LC_ALL=C grep -Eqx 'muster(\+wss)?://([][A-Za-z0-9_.:-]+:[0-9]+,?)+/[0-9a-f]{64}/[!-+.-:<-~-]{16,256}' ||
  fail "The next line of $batch is not a join string with a token. Correct it, or start it with #."

# It is recorded first: a crash here wastes a token, and never gives it to two units.
printf '%s %s\n' "$(date -u +%FT%TZ)" "$entry" >&9
sync "$batch.issued"
printf '%s\n' "$entry" >"$boot/muster-join.txt"
sync "$boot/muster-join.txt" "$boot"
echo "Stamped unit $(wc -l <"$batch.issued") of this batch."
