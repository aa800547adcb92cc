#!/usr/bin/env bash
# Everything that needs a GPU: the tests, compute-sanitizer, the benchmark and a training step.
#
#   tools/with_venv.sh tools/check_gpu.sh [MEGATRON_DEEPSPEED_CHECKOUT]
#
# It goes on after a failure, and leaves each step's output in gpu-report/.
set -uo pipefail

fork=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.." || exit
report=gpu-report
failed=()

python -c '
import sys, megatron_kernels as mk
sys.exit("check_gpu: torch sees no GPU" if mk.backends.default_device().type == "cpu" else 0)' || exit
mkdir -p "$report"

# step NAME COMMAND...
step() {
  local name=$1
  shift
  echo "\$ $*" | tee "$report/$name.txt"
  "$@" 2>&1 | tee -a "$report/$name.txt" || failed+=("$name")
}

step info megatron-kernels info
step self-test megatron-kernels test
step pytest python -m pytest tests/ops --backend gpu -q
step example python examples/train_gpt.py --compare

if python -c 'import sys, torch; sys.exit(not torch.version.cuda)'; then
  for tool in memcheck racecheck; do
    # With torch's allocator on, an access past a tensor lands in memory that is still allocated.
    step "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --kernel-name kns=2mk6kernel --error-exitcode 1 python -m megatron_kernels test
  done
fi

step bench megatron-kernels bench --plot "$report/bench.png"
if [[ $fork ]]; then step training-step python tools/time_step.py "$fork"; fi

if ((${#failed[@]})); then
  echo "check_gpu: failed: ${failed[*]}; see $report/" >&2
  exit 1
fi
echo "check_gpu: everything passed; see $report/"
