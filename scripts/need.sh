# Sourced by other scripts. `need COMMAND PACKAGE` installs a Debian package if its command is missing.
# shellcheck shell=bash

need() {
  command -v "$1" >/dev/null && return
  if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "These checks need $1, from a package such as Debian's $2." >&2
    exit 1
  fi
  apt-get update -qq
  apt-get install -y -qq "$2"
}
