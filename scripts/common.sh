# shellcheck shell=bash disable=SC2034
# What the scripts and CI share. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=$PWD/.venv
# What a release has wheels and engines for, oldest first. Each patch release of torch needs an engine of its own.
release_pythons=(3.11 3.12 3.13 3.14)
release_torches=(2.10.0 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0 2.16.0)
default_torch=2.11.0
torch_version=${RESPOOL_TORCH:-$default_torch}

# A compiler takes up to 2 GiB to read torch's headers.
jobs=$(awk -v cores="$(nproc)" '/^MemTotal/ { n = int($2 / 2^21); print (n < 1 ? 1 : (n < cores ? n : cores)) }' /proc/meminfo)
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}
# Without bytecode, each process of the tests would compile torch and transformers again.
unset PYTHONDONTWRITEBYTECODE
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1}

step() { printf '\n== [%d s] %s\n' "$SECONDS" "$*" >&2; }
fail() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

apt_get() {
  local sudo=()
  if ((EUID != 0)); then
    have sudo || fail "\`apt-get $*\` needs root, and there is no sudo. Run it as root, then run this again."
    sudo=(sudo)
  fi
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -y --no-install-recommends "$@" >&2
}

apt_update() {
  [[ -n ${apt_updated:-} ]] || apt_get update
  apt_updated=1
}

apt_install() {
  have apt-get || fail "there is no apt-get. Install what Debian calls $*, then run this again."
  step "Installing $*"
  apt_update
  apt_get install "$@"
}

# need_commands COMMAND:PACKAGE...
need_commands() {
  local pair missing=()
  for pair in "$@"; do
    have "${pair%%:*}" || missing+=("${pair#*:}")
  done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# For packages that the build can do without: where there is no apt, CMake fetches the libraries itself.
want_packages() {
  have apt-get || return 0
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

need_build_tools() {
  need_commands g++:g++ cmake:cmake ninja:ninja-build
  want_packages ca-certificates ccache libfmt-dev libsimdjson-dev zlib1g-dev libgtest-dev libgmock-dev
}

# For the test of the report's page, which skips without one. Ubuntu has no package of this name.
want_browser() {
  have chromium || ! have apt-get || ! grep -qx ID=debian /etc/os-release || apt_install chromium
}

# find_python VERSION: print a Python that can make a venv and build an extension; of that version if possible.
# Each candidate is run, since a pyenv shim is on the PATH even when its version is not active.
find_python() {
  local candidate pyenv=${PYENV_ROOT:-${HOME:-}/.pyenv}/versions
  for candidate in "python$1" "$pyenv/$1".*/bin/python "/usr/bin/python$1" \
    python3 python3.{12,13,11,14} "$pyenv"/3.*/bin/python; do
    "$candidate" - 2>/dev/null <<'PYTHON' && return
import ensurepip, os, ssl, sys, sysconfig
assert sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
assert os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
print(sys.executable)
PYTHON
  done
  return 1
}

install_python() {
  have apt-get || fail "found no Python 3.11 or newer with venv and headers. Install one, then run this again."
  apt_update
  local name
  for name in python3.{12,13,11,14}; do
    if apt-cache show "$name-venv" 2>/dev/null | grep '^Version' >/dev/null; then
      apt_install "$name" "$name-venv" "$name-dev"
      return
    fi
  done
  fail "apt offers no Python 3.11 or newer. Install one, then run this again."
}

need_venv() {
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    local python
    find_python 3.12 >/dev/null || install_python
    python=$(find_python 3.12) || fail "found no Python 3.11 or newer with venv and headers."
    step "Making .venv with $python"
    "$python" -m venv --clear "$venv"
  fi
  [[ -x $venv/bin/uv ]] || "$venv/bin/python" -m pip install -q -c scripts/constraints.txt uv
}

# install_into VENV ARGUMENT...
install_into() {
  "$venv/bin/uv" pip install --python "$1/bin/python" -c scripts/constraints.txt "${@:2}"
}

# conda_environment NAME PACKAGE...: print the folder of an environment from conda-forge, made on the first call.
conda_environment() {
  local folder=$PWD/build/conda/$1
  if [[ $(cat "$folder/packages" 2>/dev/null) != "${*:2}" ]]; then
    have micromamba || fail "there is no micromamba, which installs the release's compiler and Pythons." \
      "Install it (https://mamba.readthedocs.io), then run this again."
    step "Installing ${*:2}"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "${@:2}" >&2 ||
      fail "micromamba could not install ${*:2}"
    echo "${*:2}" >"$folder/packages"
  fi
  echo "$folder"
}

# release_python VERSION: print the folder of that Python, in its build with the GIL.
release_python() { conda_environment "python-$1" "python=$1" "python_abi=$1=*_cp${1/./}"; }

# Print the folder of the oldest libstdc++ that manylinux_2_28 allows, which is GCC 7's.
oldest_runtime() { conda_environment runtime libstdcxx-ng=7.5.0; }

# install_test_dependencies VENV TORCH_VERSION
install_test_dependencies() {
  local transformers=5.27.1
  [[ $2 != 2.1[01].* ]] || transformers=5.17.0
  install_into "$1" "torch==$2" "transformers==$transformers" -r pyproject.toml --extra test
}

# run_pytest VENV ARGUMENT...: a process for each of up to four cores, with whole files to each.
run_pytest() {
  OMP_WAIT_POLICY=passive "$1/bin/python" -m pytest --numprocesses "$((jobs < 4 ? jobs : 4))" --dist loadfile "${@:2}"
}
