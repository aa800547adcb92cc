"""Times a training step of a Megatron-DeepSpeed checkout, with and without the fused kernels.

The default is GPT 355M on one GPU: sequence 2048, micro-batch 4, global batch 8, bf16, dropout 0.1.
The unfused run needs about 60 GiB. Arguments after `--` go to pretrain_gpt.py.
"""

import argparse
import collections
import functools
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from megatron_kernels import backends, ops
from megatron_kernels.cli import output
from megatron_kernels.megatron.verify.measure import Meter, loss_of

_RESULT = "TIME_STEP_RESULT"  # set in the training process: where it writes what it measured
_WARM_UP = 4
_TIMEOUT = 3600  # seconds for one run
# The options of `run`, and the fork's.
_VARIANTS = {
    "unfused": (["--disable=kernels"], ["--no-masked-softmax-fusion"]),
    "fused": ([], []),
    "sdpa": (["--attention=sdpa"], []),
}
# By kernel name, first match first. An op that torch runs as plain arithmetic falls under "other".
_KINDS = {
    "fused attention": "flash|fmha|sdpa|scaled_dot",
    "matrix products": "gemm|cutlass|nvjet|cijk|xmma|aten::(add|b|baddb)?mm",
    "cross entropy": "cross_?entropy",
    "softmax": "softmax",
    "optimizer": "adam|multi_tensor|foreach",
    "norms": "norm",
    "dropout and residual": "dropout|bernoulli|masked_scale",
    "activation": "activation|gelu|silu|tanh",
    "rotary": "rotary",
    "communication": "nccl|gloo|c10d",
    "copies": "copy|memcpy",
    "other": "",
}


def main() -> None:
    from fork_workspace import Workspace

    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = _parser()
    args = parser.parse_args(words[:end])
    with tempfile.TemporaryDirectory() as folder:
        try:
            workspace = Workspace.create(args.checkout, Path(folder))
        except (FileNotFoundError, RuntimeError) as error:
            parser.error(str(error))
        arguments = [*_model_arguments(args, Path(folder)), *workspace.data_arguments]
        results = {
            name: _train(name, Path(folder), [*arguments, *words[end + 1 :]])
            for name in dict.fromkeys(args.variants)
        }
    if args.json:
        output.print_json(results)
    else:
        print(_format(results))


def _parser() -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkout", type=Path, help="a fork's checkout; it is copied, not changed")
    sizes = {"layers": 24, "hidden": 1024, "heads": 16, "sequence": 2048, "vocabulary": 50304}
    for name, default in {**sizes, "micro-batch": 4, "steps": 7}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=["unfused", "fused"])
    parser.add_argument("--json", action="store_true")
    return parser


def _model_arguments(args: argparse.Namespace, folder: Path) -> list[str]:
    config = {
        "train_batch_size": 2 * args.micro_batch,
        "train_micro_batch_size_per_gpu": args.micro_batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
    }
    (folder / "deepspeed.json").write_text(json.dumps(config))
    return (
        f"--num-layers={args.layers} --hidden-size={args.hidden} "
        f"--num-attention-heads={args.heads} --make-vocab-size-divisible-by={args.vocabulary} "
        f"--seq-length={args.sequence} --max-position-embeddings={args.sequence} "
        f"--micro-batch-size={args.micro_batch} --global-batch-size={2 * args.micro_batch} "
        f"--train-iters={_WARM_UP + args.steps + 1} --lr=1e-4 --split=100,0,0 --eval-iters=0 "
        "--num-workers=0 --bf16 --deepspeed --deepspeed_config=deepspeed.json --zero-stage=0"
    ).split()


def _train(variant: str, folder: Path, arguments: list[str]) -> dict[str, Any]:
    print(f"training: {variant}", file=sys.stderr)
    options, switches = _VARIANTS[variant]
    script, result = folder / "timed.py", folder / f"{variant}.json"
    script.write_bytes(Path(__file__).read_bytes())  # beside the fork's `megatron`
    command = [sys.executable, "-m", "megatron_kernels", "run", *options, script.name]
    done = subprocess.run(
        [*command, *arguments, *switches],
        cwd=folder,
        env={"CUDA_DEVICE_MAX_CONNECTIONS": "1", **os.environ, _RESULT: str(result)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_TIMEOUT,
    )
    if done.returncode or not result.is_file():
        raise SystemExit(f"{done.stdout[-4000:]}\nthe {variant} run failed; its output ends above")
    return dict(json.loads(result.read_text()))


def _format(results: dict[str, dict[str, Any]]) -> str:
    runs = list(results.values())

    def row(label: str, key: str, style: str) -> list[str]:
        return [label, *(format(run[key], style) for run in runs)]

    rows = [
        row("step, ms (median)", "step_ms", ".1f"),
        ["speed-up", *(f"{runs[0]['step_ms'] / run['step_ms']:.2f}" for run in runs)],
        row("kernels, ms", "kernel_ms", ".1f"),
        *(
            [f"  {kind}", *(f"{run['kinds'].get(kind, 0):.1f}" for run in runs)]
            for kind in _KINDS
            if any(kind in run["kinds"] for run in runs)
        ),
        row("host, ms (profiled)", "host_ms", ".1f"),
        row("launches", "launches", "d"),
        row("  of ours", "our_launches", "d"),
        row("peak memory, GiB", "peak_gib", ".2f"),
        row("last loss", "loss", ".4f"),
    ]
    title = f"{runs[0]['device']}, torch {torch.__version__}, backend {runs[0]['backend']}"
    if runs[0]["device"] == "CPU":
        title += "\nNo GPU: these figures count torch's CPU ops, and say nothing of a GPU's speed."
    return f"{title}\n\n{output.table(['', *results], rows)}"


def measure(result: Path) -> None:
    """In the training process: times each step after the warm-up, and profiles the last."""
    from megatron import get_args, training

    train_step = training.train_step
    new_meter = functools.cache(lambda: Meter(_WARM_UP))  # once the fork has chosen its device

    def timed(*args: Any, **kwargs: Any) -> Any:
        meter, step = new_meter(), functools.partial(train_step, *args, **kwargs)
        if len(meter.times_ms) + 1 < get_args().train_iters:
            return meter.time(step)
        figures = {
            "device": meter.device_name,
            "backend": backends.backend_for(meter.device).name,
            "step_ms": meter.step_ms,
            "peak_gib": meter.peak_gib,
        }
        outcome, profiled = _profile(step, meter)
        result.write_text(json.dumps({**figures, **profiled, "loss": loss_of(outcome)}))
        return outcome

    training.train_step = timed
    runpy.run_path("pretrain_gpt.py", run_name="__main__")


def _profile(step: Callable[[], Any], meter: Meter) -> tuple[Any, dict[str, Any]]:
    before = ops.launch_counts.total()
    with torch.profiler.profile() as profile:
        outcome = meter.time(step)
    events = profile.events()
    if meter.device.type == "cpu":
        # torch's ops, and our autograd functions, which launch without going through an op.
        computes = re.compile(r"(aten|c10d|megatron_kernels)::|\w+_?forward|rotary", re.I)
        work = [(e.name, e.self_cpu_time_total) for e in events if computes.match(e.name)]
        waited = sum(us for _, us in work)
    else:
        # A range such as the optimizer's step is mirrored on the device, over its kernels.
        on_host = {e.name for e in events if e.device_type == DeviceType.CPU}
        work = [(e.name, e.time_range.elapsed_us()) for e in events if e.name not in on_host]
        blocking = re.compile(r"^(cuda|hip|ze|ur)\w*(Synchronize|Memcpy|Wait|Finish)")
        waited = sum(e.self_cpu_time_total for e in events if blocking.match(e.name))
    kinds: dict[str, float] = collections.defaultdict(float)
    for name, us in work:
        kinds[next(k for k, words in _KINDS.items() if re.search(words, name, re.I))] += us / 1e3
    return outcome, {
        "kernel_ms": sum(kinds.values()),
        "kinds": kinds,
        "host_ms": meter.times_ms[-1] - waited / 1e3,
        "launches": len(work),
        "our_launches": ops.launch_counts.total() - before,
    }


if __name__ == "__main__":
    if _RESULT in os.environ:
        measure(Path(os.environ[_RESULT]))
    else:
        main()
