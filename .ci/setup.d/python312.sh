#!/usr/bin/env bash
# The comma device's Python: 3.12 with numpy alone, from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/install.sh

prefix=third_party/python-3.12
if [ ! -x "$prefix/bin/python3.12" ]; then
  from_conda_forge "$prefix" python=3.12 numpy
fi
