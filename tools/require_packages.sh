#!/bin/sh
# Make sure that these Debian packages are installed. Only CI installs them; elsewhere this prints the command.
# Usage: require_packages.sh PACKAGE...
set -eu
missing=
for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ -z "${CI:-}" ]; then
    echo "This needs Debian packages that are not installed. Run:" >&2
    echo "    sudo apt-get install --no-install-recommends$missing" >&2
    exit 1
fi
as_root=sudo
[ "$(id -u)" != 0 ] || as_root=
$as_root apt-get update -qq </dev/null >&2
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing </dev/null >&2
