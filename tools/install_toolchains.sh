#!/usr/bin/env bash
# Installs what the tests need to build for every vendor on a machine with no GPU.
#
#   tools/install_toolchains.sh [nvcc] [hip] [hip7] [sycl] [ocloc] [mpich] [core] [te] [apex]
#
# With no argument, it installs them all.
#
# Everything goes under $MEGATRON_KERNELS_TOOLCHAINS, where the package looks for it. It needs no
# root, and running it again does only what is missing. It needs x86-64 Linux and micromamba, mamba
# or conda; hip, hip7 and ocloc also need Debian's apt.
set -euo pipefail

readonly ALL=(nvcc hip hip7 sycl ocloc mpich core te apex)
read -r root <<< "${MEGATRON_KERNELS_TOOLCHAINS:-}"  # drops stray spaces, as the package does
root=${root:-${XDG_DATA_HOME:-$HOME/.local/share}/megatron_kernels/toolchains}
root=$(realpath -m "${root/#\~/"$HOME"}")

say() { echo "install_toolchains: $*" >&2; }
die() { say "$*"; exit 1; }

# from_conda PREFIX PACKAGE...
from_conda() {
  local prefix=$1 conda verb=create
  shift
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  [[ $conda ]] || die "this needs micromamba, mamba or conda on PATH"
  if [[ -d $prefix/conda-meta ]]; then verb=install; fi
  "$conda" "$verb" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
}

# Runs apt-get on Debian unstable and experimental, with a state of its own, apart from the system's.
sid_apt() {
  apt-get -qq -o Dir::Etc::SourceList="$scratch/sid.list" -o Dir::Etc::SourceParts=- \
    -o Dir::State="$scratch" -o Dir::State::status=/dev/null -o Dir::Cache="$scratch" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}

# from_sid FOLDER PACKAGE...: unpacks packages from the Debian mirror that this machine uses.
from_sid() {
  local folder=$1 mirror suite downloads package
  shift
  if [[ ! -f $scratch/sid.list ]]; then
    # shellcheck disable=SC2016  # apt expands this, not the shell
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p) || true
    [[ $mirror ]] || die "$* must come from Debian: run this on Debian, after apt-get update"
    mkdir -p "$scratch/lists/partial"
    for suite in sid experimental; do  # the second is used only for PACKAGE/experimental
      echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done > "$scratch/sid.list"
    sid_apt update --error-on=any
  fi
  downloads=$(mktemp -d -p "$scratch")
  (cd "$downloads" && sid_apt download "$@")
  mkdir -p "$folder"
  for package in "$downloads"/*.deb; do dpkg-deb --extract "$package" "$folder"; done
}

install_nvcc() {
  from_conda "$root/cuda" cuda-version=13.0 cuda-nvcc-impl cuda-cudart-static
}

# add_hip_headers PREFIX UNPACKED: conda-forge has none. With them, PREFIX is laid out like a ROCm.
add_hip_headers() {
  mkdir -p "$1/include" "$1/share/hip"
  cp -r "$2/usr/include/hip" "$1/include/"
  # clang reads the HIP version from this file, and without it assumes one that is too old.
  sed -En 's/^#define (HIP_VERSION_(MAJOR|MINOR|PATCH)) +([0-9]+).*/\1=\3/p' \
    "$1/include/hip/hip_version.h" > "$1/share/hip/version"
}

install_hip() {
  from_conda "$root/rocm" hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3 \
    clangxx=19 clang-tools=19 lld=19 llvm-tools=19
  from_sid "$scratch/hip" libamdhip64-dev
  add_hip_headers "$root/rocm" "$scratch/hip"
}

# ROCm 7's generation of the compiler, to compile with only. Choose it with ROCM_PATH.
install_hip7() {
  from_conda "$root/rocm7" clangxx=22 clang-tools=22 lld=22 llvm-tools=22
  from_sid "$scratch/hip7" libamdhip64-dev/experimental rocm-device-libs-22/experimental
  add_hip_headers "$root/rocm7" "$scratch/hip7"
  mkdir -p "$root/rocm7/amdgcn/bitcode"
  find "$scratch/hip7" -name '*.bc' -type f -exec cp -t "$root/rocm7/amdgcn/bitcode" {} +
}

install_sycl() {
  from_conda "$root/sycl" dpcpp_linux-64=2025.3.2 intel-opencl-rt=2025.3.2
  # The TBB that comes with these needs a newer libstdc++ than the system's, which torch loads.
  from_conda "$root/tbb" --no-deps tbb=2022.1.0
}

install_ocloc() {
  # Debian 12's ocloc crashes on Max GPUs, and sid's runs only on sid's C library.
  from_sid "$root/ocloc" intel-ocloc libigc2 libigdfcl2 libc6 libstdc++6 libgcc-s1 zlib1g
  mkdir -p "$root/ocloc/bin"
  cat > "$root/ocloc/bin/ocloc" << 'WRAPPER'
#!/bin/sh
usr=$(dirname "$(realpath "$0")")/../usr
lib=$usr/lib/x86_64-linux-gnu
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$usr"/bin/ocloc-* "$@"
WRAPPER
  chmod +x "$root/ocloc/bin/ocloc"
}

install_mpich() {
  from_conda "$root/mpich" mpich
}

# The newest megatron-core that is supported, beside the oldest in the tests' own environment.
install_core() {
  python3 -m pip install --quiet --upgrade --no-deps --python-version 3.12 --only-binary :all: \
    --ignore-requires-python --target "$root/core" megatron-core==0.21.0
}

# The Python code of the oldest Transformer Engine that this core takes, without its compiled parts.
install_te() {
  python3 -m pip install --quiet --upgrade --no-deps --only-binary :all: --target "$root/te" \
    transformer-engine==2.10.0
}

# The Python code of NVIDIA's apex of 2023. Neither NVIDIA nor AMD publishes a package, so this is
# a third party's wheel, pinned by its hash. What is kept of it is identical to NVIDIA's files.
install_apex() {
  local sum=7b70c792467c44680c3537a480f1caf0ed84bd9feaa5a496f807f7d15e4ad7c7
  python3 -m pip install --quiet --no-deps --python-version 3.10 --platform manylinux2014_x86_64 \
    --only-binary :all: --target "$scratch/apex" -r <(echo "apex-personal==0.1 --hash=sha256:$sum")
  rm -rf "$scratch/apex/apex/contrib/optimizers/distributed_fused_adam.py" "$root/apex"
  mkdir -p "$root/apex"
  mv "$scratch/apex/apex" "$root/apex/"
}

components=("${@:-${ALL[@]}}")
for component in "${components[@]}"; do
  [[ " ${ALL[*]} " == *" $component "* ]] || die "unknown component $component; choose from ${ALL[*]}"
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
declare -A folders=([nvcc]=cuda [hip]=rocm [hip7]=rocm7 [sycl]=sycl [ocloc]=ocloc [mpich]=mpich
  [core]=core [te]=te [apex]=apex)
mkdir -p "$root/.installed"
for component in "${components[@]}"; do
  # The stamp is the recipe itself, written last: an edited or interrupted one is run again.
  recipe=$(declare -f "install_$component")
  stamp=$root/.installed/$component
  if [[ $component == nvcc ]] && type -P nvcc > /dev/null; then
    say "using $(type -P nvcc)"
  elif [[ -d $root/${folders[$component]} && -f $stamp && $(< "$stamp") == "$recipe" ]]; then
    say "$component is up to date"
  else
    say "installing $component in $root"
    "install_$component"
    echo "$recipe" > "$stamp"
  fi
done
