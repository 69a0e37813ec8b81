# Sourced by other scripts. Makes sure that jobs can be built, and defines `guest_cargo`, the cargo that builds them.
# shellcheck shell=bash

has_wasm_target() {
  [[ -d $("$1" --print target-libdir --target wasm32-wasip2 2>/dev/null) ]]
}

if [[ -z ${WASMGRID_GUEST_TOOLCHAIN:-} ]] && ! has_wasm_target rustc && ! rustup target add wasm32-wasip2; then
  echo "Jobs need the wasm32-wasip2 target. Install rustup, or set WASMGRID_GUEST_TOOLCHAIN, and run this again." >&2
  exit 1
fi

guest_cargo() {
  PATH=${WASMGRID_GUEST_TOOLCHAIN:+$WASMGRID_GUEST_TOOLCHAIN:}$PATH cargo "$@"
}
