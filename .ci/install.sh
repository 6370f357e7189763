# Installers that .ci/run and the scripts in setup.d source.

from_debian() {
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# from_conda_forge PREFIX PACKAGE...
from_conda_forge() {
  command -v micromamba >/dev/null || { echo "$0: $2 comes from conda-forge. Install micromamba." >&2; exit 1; }
  micromamba create -y -q -p "$PWD/$1" -c conda-forge "${@:2}"
}
