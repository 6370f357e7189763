#!/usr/bin/env bash
# Tests link C libraries with gcc and g++, under the sanitizers, through CMake, and for arm64.
set -euo pipefail
source "$(dirname "$0")/../install.sh"

packages=(g++ make cmake gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
dpkg -s "${packages[@]}" >/dev/null 2>&1 || from_debian "${packages[@]}" >/dev/null
