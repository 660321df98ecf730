#!/bin/sh
# Install Debian's nginx, Redis and PostgreSQL for the integration tests, unless all are there.
set -eu
PATH=$PATH:/usr/sbin
command -v nginx >/dev/null && command -v redis-server >/dev/null &&
    ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 && exit 0
[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends nginx redis-server postgresql
