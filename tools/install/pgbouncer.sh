#!/usr/bin/env bash
# Debian's PgBouncer, which the gate is tested behind, and `make bench` compares with.
set -euo pipefail
source tools/packages.sh
PATH=$PATH:/usr/sbin command -v pgbouncer >/dev/null || apt_install pgbouncer
