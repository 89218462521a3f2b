#!/bin/sh
# Installs those of the named Debian packages that are missing. Without root, it prints the command that would.
set -eu

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu, so its own versions of these must be installed: $*" >&2
  exit 0
fi

# Two makes may be here at once, and apt does not wait for its lock.
exec 9<"$0"
flock 9

missing=
for package in "$@"; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ]; then
  echo "Some packages are missing. Install them with: sudo apt-get install$missing" >&2
  exit 1
fi
apt-get update -qq
# shellcheck disable=SC2086  # One word for each package.
DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $missing
