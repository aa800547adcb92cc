#!/usr/bin/env bash
# Runs op tests with the emulated kernels under AddressSanitizer and UBSan.
#
#   tools/sanitize.sh                                   the fuzzer and the tests of awkward layouts
#   tools/sanitize.sh -k fuzzed --fuzz-seeds 200        any other arguments for pytest
set -euo pipefail
cd "$(dirname "$0")/.."

chosen="fuzzed or odd_width or length_cap or width_cap or broadcasts or packed_qkv"
cxx=${CXX:-g++}
# ASan must be loaded first, and finds the C++ runtime's functions only if that is loaded too.
LD_PRELOAD="$($cxx -print-file-name=libasan.so) $($cxx -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 MEGATRON_KERNELS_SANITIZE=1 \
  exec python -m pytest tests/ops --backend cuda-emulated --capture=sys -q -n auto -k "$chosen" "$@"
