#!/usr/bin/env bash
# strace shows that no process forks once it has a GPU open.
set -euo pipefail
source "$(dirname "$0")/../install.sh"

command -v strace >/dev/null || from_debian strace
