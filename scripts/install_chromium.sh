#!/usr/bin/env bash
# Puts Debian's Chromium on PATH, for the playground's tests.
set -euo pipefail
command -v chromium >/dev/null && exit
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "The playground's tests need chromium on PATH. On Debian: sudo apt-get install chromium" >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o Acquire::Retries=3 update
apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 install --no-install-recommends chromium fonts-dejavu-core
