#!/usr/bin/env bash
# The GPU checks that need a checkout. For the rest, and first, run `megatron-kernels report`.
#
#   tools/check_gpu.sh [pytest] [example] [memcheck] [racecheck] [MEGATRON_DEEPSPEED_CHECKOUT]
#
#   pytest                the op tests; needs pytest and pytest-xdist
#   example               trains the small GPT, fused and not
#   memcheck, racecheck   the self-test under NVIDIA's compute-sanitizer
#   a checkout            times its training step; needs DeepSpeed
#
# With no step named, it runs all that suit the GPU. Each is stopped after ten minutes, and what it
# compiled stays in the cache. It goes on after a failure, and leaves the output in gpu-report/.
set -uo pipefail

readonly LIMIT=600 OUT=gpu-report
die() { echo "check_gpu: $*" >&2; exit 2; }

steps=()
fork=
for word in "$@"; do
  case $word in
    pytest | example | memcheck | racecheck) steps+=("$word") ;;
    *)
      [[ -d $word ]] || die "$word is no folder, nor one of pytest, example, memcheck, racecheck"
      fork=$(realpath "$word")
      ;;
  esac
done
cd "$(dirname "$0")/.." || exit

backend=$(python -c '
import megatron_kernels as mk
print(mk.backend_for(mk.backends.default_device()).name)') || exit
[[ $backend =~ ^(cuda|hip|sycl)$ ]] || die "torch sees no GPU, or the $backend backend is chosen"
if ((!${#steps[@]})); then
  steps=(pytest example)
  if [[ $backend == cuda ]]; then steps+=(memcheck racecheck); fi
fi
if [[ $fork ]]; then steps+=(training-step); fi

# Two cores for each process, and no more of them than a GPU has room for.
processes=$(($(nproc) / 2))
processes=$((processes < 1 ? 1 : processes > 8 ? 8 : processes))

run_step() {
  case $1 in
    pytest)
      local status=0 tests=(python -m pytest tests/ops --backend gpu --sweeps -q)
      MAX_JOBS=2 "${tests[@]}" -n "$processes" -k 'not huge' || status=1
      "${tests[@]}" -k huge && return $status # each of these takes most of a GPU's memory
      ;;
    example) python examples/train_gpt.py --compare ;;
    memcheck | racecheck)
      type compute-sanitizer || return
      python -m megatron_kernels test > /dev/null || return # compiles on every core
      # With torch's allocator on, an access past a tensor lands in memory that is still allocated.
      python -c 'from megatron_kernels.checks.workloads import OPS; print(*OPS)' |
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=2 xargs -n 1 -P "$processes" \
          compute-sanitizer --tool "$1" --kernel-name kns=2mk6kernel --error-exitcode 1 \
          python -m megatron_kernels test --ops
      ;;
    training-step) python tools/time_step.py "$fork" ;;
  esac
}
export -f run_step
export processes fork

mkdir -p "$OUT" || exit
failed=()
for step in "${steps[@]}"; do
  echo "== $step"
  # timeout starts a process group, to stop all of a step, and Ctrl-C does not reach that.
  timeout --verbose --kill-after 10 $LIMIT bash -o pipefail -c 'run_step "$1"' bash "$step" \
    > >(tee "$OUT/$step.txt") 2>&1 &
  trap 'kill $!; exit 130' INT TERM
  wait $! || failed+=("$step")
done

if ((${#failed[@]})); then
  echo "check_gpu: failed: ${failed[*]}; see $OUT/" >&2
  exit 1
fi
echo "check_gpu: passed: ${steps[*]}; see $OUT/"
