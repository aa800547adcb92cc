#!/usr/bin/env bash
# Runs the tests that depend most on torch's version, with another torch in a throwaway environment.
#
#   tools/check_torch.sh 'torch==2.4.*'
#   tools/check_torch.sh torch              (the newest)
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-cache-dir --no-compile "${1:?name a torch, as for pip}" \
  matplotlib ninja numpy pytest pytest-xdist tabulate tqdm
"$venv/bin/python" -c 'import torch; print("torch", torch.__version__)'

# Without bytecode, each process would compile torch anew.
env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -m pytest -n auto -q -p no:cacheprovider \
  tests/ops/test_{torch_integration,torch_private,replay,nn,dropout}.py \
  tests/attention tests/forks/test_{seams,apex,fixes,checkpoint_fixes}.py \
  tests/forks/test_startup_check.py::test_sound_kernels_pass \
  tests/forks/test_miniature.py::test_fp32_gradients_equal_the_unpatched_models \
  tests/forks/test_meddling.py::test_the_summary_names_each_module_that_was_left_alone_once
