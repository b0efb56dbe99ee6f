# shellcheck shell=bash
# need_rust_targets TARGET…: makes sure that the cargo on PATH can build for each target.
# It asks rustup first, and then takes a toolchain from conda-forge into the user's cache folder.

has_rust_targets() {
  local target
  for target in "$@"; do
    [ -d "$(rustc --print target-libdir --target "$target")" ] || return 1
  done
}

need_rust_targets() {
  local version=1.96.0 host target
  local toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/tilegrad/rust-$version
  has_rust_targets "$@" && return
  if [ ! -d "$toolchain" ] && command -v rustup >/dev/null; then
    echo "Installing Rust's standard library for $* with rustup" >&2
    rustup target add "$@" && return
  fi
  host=$(rustc --print host-tuple)
  PATH=$toolchain/bin:$PATH
  has_rust_targets "$@" && return
  if ! command -v micromamba >/dev/null; then
    echo "error: Rust's standard library for $* is missing; install it with: rustup target add $*" >&2
    return 1
  fi
  echo "Installing Rust $version for $* from conda-forge in $toolchain" >&2
  local packages=("rust=$version") action=create
  for target in "$host" "$@"; do packages+=("rust-std-$target=$version"); done
  [ -d "$toolchain/conda-meta" ] && action=install
  micromamba "$action" -y -q -p "$toolchain" -c conda-forge --no-deps "${packages[@]}" >&2
  hash -r
}
