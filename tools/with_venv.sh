#!/usr/bin/env bash
# Runs a command in .venv, after creating it with this checkout and its development tools.
#
#   tools/with_venv.sh pytest -n auto
#
# If $PYTHON (default: python3) already has a torch, such as a ROCm or XPU build, that one is used.
set -euo pipefail

checkout=$(realpath "$(dirname "$0")/..")
venv=$checkout/.venv
python=${PYTHON:-python3}

# The stamp is written last, so an interrupted or outdated install is run again.
if ! cmp -s "$checkout/pyproject.toml" "$venv/installed"; then
  echo "with_venv: installing into $venv" >&2
  "$python" -m venv "$venv"
  torch_site=$("$python" -c '
import importlib.util, pathlib
spec = importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).parents[1] if spec else "")')
  site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  if [[ -z $torch_site ]]; then
    "$venv/bin/python" -m pip install --quiet torch==2.13.0
  elif [[ ! $torch_site -ef $site ]]; then
    echo "$torch_site" > "$site/existing-torch.pth"
  fi
  # With a GPU the kernels run on it, and for a torch that is built for CUDA 13, pip has nvcc.
  extras=$("$venv/bin/python" -W ignore -c '
import torch
print("dev,nvcc" if (torch.version.cuda or "").startswith("13.") else "dev")')
  "$venv/bin/python" -m pip install --quiet --editable "${checkout}[$extras]"
  # Not in an extra: to install it beside an older torch, pip would replace that torch.
  if "$venv/bin/python" -W ignore -c 'import torch; exit(torch.__version__ < "2.6")'; then
    "$venv/bin/python" -m pip install --quiet --no-deps 'megatron-core==0.16.*'
  fi
  cp "$checkout/pyproject.toml" "$venv/installed"
fi

PATH=$venv/bin:$PATH exec "$@"
