#!/usr/bin/env bash
# Debian's Alertmanager, unpacked rather than installed: the package starts a service.
set -euo pipefail
target=$PWD/.tools/alertmanager
templates=/usr/share/prometheus/alertmanager # Debian's build looks nowhere else
[ -x "$target/bin/alertmanager" ] && [ -f "$templates/default.tmpl" ] && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get download prometheus-alertmanager ||
  { apt-get -o DPkg::Lock::Timeout=600 update && apt-get download prometheus-alertmanager; }
dpkg-deb --extract ./*.deb root
mkdir -p "$target/bin"
copy=(install -D -m 644 -t "$templates" "root$templates"/*.tmpl)
[ "$(id -u)" = 0 ] || copy=(sudo "${copy[@]}")
[ -f "$templates/default.tmpl" ] || "${copy[@]}"
cp root/usr/bin/prometheus-alertmanager "$target/bin/alertmanager"
