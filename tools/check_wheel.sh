#!/usr/bin/env bash
# Installs the package outside the checkout and runs its kernel tests and its demo there.
#
#   tools/check_wheel.sh [wheel] [sdist] [git]      (default: wheel)
#
# wheel and sdist are made from the working tree, and git installs the last commit. The package's
# dependencies, build and twine come from the environment of $PYTHON (default: python), which
# is left as it is.
set -euo pipefail

python=$("${PYTHON:-python}" -c 'import sys; print(sys.executable)')
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH MEGATRON_KERNELS_BACKEND MEGATRON_KERNELS_NO_JIT

say() { echo "check_wheel: $*" >&2; }
die() { say "$*"; exit 1; }

# From a copy, since setuptools packs whatever an earlier build left in build/. The wheel is made
# from the sdist, so a file that the sdist lacks is missed in both.
build_distributions() {
  [[ -d dist ]] && return
  mkdir tree
  git -C "$checkout" ls-files -z --cached --others --exclude-standard |
    tar -C "$checkout" --null --files-from=- --ignore-failed-read -c | tar -C tree -x
  "$python" -m build --outdir dist tree > build.log 2>&1 || { cat build.log; die "build failed"; }
  "$python" -m twine check --strict dist/*
}

for kind in "${@:-wheel}"; do
  sources=tree
  case $kind in
    wheel) build_distributions && package=(dist/*-py3-none-any.whl) ;;
    sdist) build_distributions && package=(dist/*.tar.gz) ;;
    git)
      sources=clone
      git clone --quiet "$checkout" clone
      package=("git+file://$scratch/clone")
      ;;
    *) die "unknown kind $kind; choose from wheel sdist git" ;;
  esac

  say "installing from the $kind"
  site=$scratch/$kind
  "$python" -m pip install --quiet --no-deps --no-compile --target "$site" "${package[@]}"
  diff --recursive --brief "$sources/csrc" "$site/megatron_kernels/csrc"
  diff --recursive --brief --exclude=csrc "$sources/megatron_kernels" "$site/megatron_kernels"
  cmp "$sources/LICENSE" "$site"/megatron_kernels-*.dist-info/licenses/LICENSE
  (
    export PYTHONPATH=$site MEGATRON_KERNELS_CACHE=$scratch/$kind-cache
    used=$("$python" -c 'from megatron_kernels.backends import CSRC; print(CSRC)')
    [[ $used -ef $site/megatron_kernels/csrc ]] || die "the $kind would compile from $used"
    "$site/bin/megatron-kernels" test --quick
    "$site/bin/megatron-kernels" demo --steps 3
  )
  say "the $kind passes"
done
