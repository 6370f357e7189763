#!/usr/bin/env bash
# The remote cache's tests start nginx themselves, on loopback.
set -euo pipefail
source "$(dirname "$0")/../install.sh"

PATH=$PATH:/usr/sbin command -v nginx >/dev/null || from_debian nginx
