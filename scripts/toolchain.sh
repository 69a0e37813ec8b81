# Sourced by other scripts. Makes sure that jobs can be built, and defines `guest_cargo`, the cargo that builds them.
# shellcheck shell=bash

has_wasm_target() {
  [[ -d $("$1" --print target-libdir --target wasm32-unknown-unknown 2>/dev/null) ]]
}

if [[ -z ${WASMGRID_GUEST_TOOLCHAIN:-} ]] && ! has_wasm_target rustc && ! rustup target add wasm32-unknown-unknown; then
  prefix=${XDG_CACHE_HOME:-$HOME/.cache}/wasmgrid/guest-toolchain
  if ! has_wasm_target "$prefix/bin/rustc"; then
    if ! command -v micromamba >/dev/null; then
      echo "Jobs need the wasm32-unknown-unknown target. Install rustup or micromamba, and run this again." >&2
      exit 1
    fi
    micromamba create --yes --prefix "$prefix" --channel conda-forge rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0
  fi
  export WASMGRID_GUEST_TOOLCHAIN=$prefix/bin
fi

guest_cargo() {
  PATH=${WASMGRID_GUEST_TOOLCHAIN:+$WASMGRID_GUEST_TOOLCHAIN:}$PATH cargo "$@"
}
