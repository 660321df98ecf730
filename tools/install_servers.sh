#!/bin/sh
# Install Debian's nginx and Redis for the integration tests, unless both are there.
set -eu
PATH=$PATH:/usr/sbin
command -v nginx >/dev/null && command -v redis-server >/dev/null && exit 0
[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends nginx redis-server
