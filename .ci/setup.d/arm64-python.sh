#!/usr/bin/env bash
# Debian's arm64 Python with numpy, unpacked into a folder. Tests run it under qemu-user (qemu.sh) as the device.
set -euo pipefail
root=$PWD/third_party/arm64-python
[ -d "$root/site/numpy" ] && exit 0

# apt gets lists and a status of its own, so the machine's packages are left alone.
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"
touch "$state/status"
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
  -oDir::State::Lists="$state/lists" -oDir::State::status="$state/status" -oDir::Cache="$state"
  -oDir::Cache::Archives="$state/archives" -oDebug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$state"/archives/*.deb; do dpkg -x "$package" "$root"; done
# Where /usr is merged, no package holds /lib, in which programs look for the loader.
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
python -m pip install --quiet --target "$root/site" --platform manylinux_2_28_aarch64 \
  --python-version "${version#python}" --only-binary=:all: numpy==2.3.5
