#!/usr/bin/env bash
# The bounded wait's aarch64 code runs under qemu-user.
set -euo pipefail
source "$(dirname "$0")/../install.sh"

command -v qemu-aarch64 >/dev/null || from_debian qemu-user
