"""Times a training step of a Megatron checkout, with and without the fused kernels.

With no GPU it counts the step instead, as tools/step_counter.py describes. A step is in bf16.
The recipes gpt and llama are for deepspeedai's fork and for Megatron-LM, qwen3… for Megatron-LM,
and bloom… for BigScience's. Unfused, gpt needs about 60 GiB.
Arguments after `--` go to pretrain_gpt.py.
"""

import argparse
import collections
import functools
import importlib
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from megatron_kernels import backends, ops
from megatron_kernels.cli import output
from megatron_kernels.distributed.devices import accelerator_type
from megatron_kernels.megatron import NAMES
from megatron_kernels.megatron.verify.measure import Meter, loss_of

_RESULT = "TIME_STEP_RESULT"  # set in the training process: where it writes what it measured
_WARM_UP = 4
_TIMEOUT = 3600  # seconds for one run
# The options of `run`, and the fork's.
_VARIANTS = {
    "unfused": (["--disable=kernels"], ["--no-masked-softmax-fusion"]),
    "softmax": (["--attention=softmax"], []),
    "fused": ([], []),
    "linear": (["--enable=linear-cross-entropy"], []),
}
_SIZES = ("layers", "hidden", "heads", "sequence", "vocabulary", "micro-batch")
_LLAMA = (
    "--ffn-hidden-size=8192 --num-key-value-heads=8 --swiglu --normalization=rmsnorm "
    "--use-rotary-position-embeddings --disable-bias-linear --no-query-key-layer-scaling "
    "--attention-dropout=0 --hidden-dropout=0"
)
_MEGATRON_LM_SPELLING = {
    "--num-key-value-heads=8": "--group-query-attention --num-query-groups=8",
    "--normalization=rmsnorm": "--normalization=RMSNorm",
    "--use-rotary-position-embeddings": "--position-embedding-type=rope",
    "--no-query-key-layer-scaling": "",
}
_BLOOM = "--position-embedding-type=alibi --embed-layernorm"
_QWEN3 = (
    "--swiglu --normalization=RMSNorm --position-embedding-type=rope --disable-bias-linear "
    "--qk-layernorm --kv-channels=128 --group-query-attention --attention-dropout=0 "
    "--hidden-dropout=0"
)
_LARGE_QWEN3 = f"{_QWEN3} --untie-embeddings-and-output-weights"
_EXPERTS = (
    "--num-experts=128 --moe-router-topk=8 --moe-ffn-hidden-size=768 --moe-router-dtype=fp32 "
    "--moe-token-dispatcher-type=alltoall"
)
_RECIPES = {
    "gpt": ((24, 1024, 16, 2048, 50304, 4), ""),
    "llama": ((16, 2048, 32, 4096, 128256, 1), _LLAMA),
    "bloom": ((24, 2048, 16, 2048, 131072, 2), _BLOOM),
    "bloom-8k": ((24, 2048, 16, 8192, 131072, 1), _BLOOM),
    "qwen3-0.4b": (  # OpenEuroLLM's model of 0.39B parameters
        (22, 768, 8, 4096, 262144, 4),
        f"{_QWEN3} --num-query-groups=8 --ffn-hidden-size=2304",
    ),
    "qwen3-8b": (
        (36, 4096, 32, 4096, 151936, 1),
        f"{_LARGE_QWEN3} --num-query-groups=8 --ffn-hidden-size=12288",
    ),
    "qwen3-30b": (
        (48, 2048, 32, 4096, 151936, 1),
        f"{_LARGE_QWEN3} --num-query-groups=4 {_EXPERTS}",
    ),
}
_TOOLS = Path(__file__).resolve().parent
# By kernel name, first match first. An op that torch runs as plain arithmetic falls under "other".
# AOTriton's attention kernels, on AMD, are attn_fwd and bwd_….
_KINDS = {
    "fused attention": "flash|fmha|sdpa|scaled_dot|^attn_fwd|^bwd_(kernel|preprocess|postprocess)",
    "matrix products": "gemm|cutlass|nvjet|cijk|xmma|aten::(add|b|baddb)?mm",
    "cross entropy": "cross_?entropy|redo_?weight",
    "split, QK norm and rotary": "split_?qkv",
    "permutation": "list_?places|(spread|collect)_?tokens|permute|index_?select|scatter_add",
    "softmax": "softmax",
    "optimizer": "adam|multi_tensor|foreach",
    "norms": "norm",
    "dropout and residual": "dropout|bernoulli|masked_scale",
    "activation": "activation|weighted_?gate|gelu|silu|tanh",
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
    for name, size in zip(_SIZES, _RECIPES[args.recipe][0], strict=True):
        attribute = name.replace("-", "_")
        setattr(args, attribute, getattr(args, attribute) or size)
    with tempfile.TemporaryDirectory() as folder:
        try:
            workspace = Workspace.create(args.checkout, Path(folder))
        except (FileNotFoundError, RuntimeError) as error:
            parser.error(str(error))
        arguments = [*_model_arguments(args), *workspace.data_arguments]
        if workspace.is_megatron_lm:
            arguments = _for_megatron_lm(arguments, args.fp32_gradients)
        else:
            arguments += _deepspeed_arguments(args, Path(folder))
        variants = {name: _VARIANTS[name] for name in args.variants}
        options, switches = variants[args.variants[-1]]
        for name in args.without:
            variants[f"no {name}"] = [*options, f"--disable={name}"], switches
        results = {
            name: _train(name, *variant, Path(folder), [*arguments, *words[end + 1 :]])
            for name, variant in variants.items()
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
    parser.add_argument("--recipe", choices=_RECIPES, default="gpt", help="default: gpt")
    for name in _SIZES:
        parser.add_argument(f"--{name}", type=positive, help="default: the recipe's")
    parser.add_argument(
        "--micro-batches", type=positive, default=2, help="micro-batches in a step (default: 2)"
    )
    parser.add_argument(
        "--fp32-gradients",
        action="store_true",
        help="shard the optimizer, and sum the gradients in fp32",
    )
    parser.add_argument("--steps", type=positive, default=7, help="steps to time (default: 7)")
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=["unfused", "fused"])
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=NAMES,
        metavar="FUSION",
        help="for each, run the last variant again with it disabled",
    )
    parser.add_argument("--json", action="store_true")
    return parser


def _deepspeed_arguments(args: argparse.Namespace, folder: Path) -> list[str]:
    batch, stage = args.micro_batches * args.micro_batch, int(args.fp32_gradients)
    config = {
        "train_batch_size": batch,
        "train_micro_batch_size_per_gpu": args.micro_batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
        "data_types": {"grad_accum_dtype": "fp32" if args.fp32_gradients else "bf16"},
    }
    (folder / "deepspeed.json").write_text(json.dumps(config))
    return ["--deepspeed", "--deepspeed_config=deepspeed.json", f"--zero-stage={stage}"]


def _for_megatron_lm(arguments: list[str], fp32_gradients: bool) -> list[str]:
    gradients = "--use-distributed-optimizer" if fp32_gradients else "--grad-reduce-in-bf16"
    words = [_MEGATRON_LM_SPELLING.get(word, word) for word in arguments]
    return " ".join([*words, gradients, "--no-create-attention-mask-in-dataloader"]).split()


def _model_arguments(args: argparse.Namespace) -> list[str]:
    batch = args.micro_batches * args.micro_batch
    return (
        f"--num-layers={args.layers} --hidden-size={args.hidden} "
        f"--num-attention-heads={args.heads} --make-vocab-size-divisible-by={args.vocabulary} "
        f"--seq-length={args.sequence} --max-position-embeddings={args.sequence} "
        f"--micro-batch-size={args.micro_batch} --global-batch-size={batch} "
        f"--train-iters={_WARM_UP + args.steps + 1} --lr=1e-4 --split=100,0,0 --eval-iters=0 "
        "--eval-interval=1000 --num-workers=0 --bf16 " + _RECIPES[args.recipe][1]
    ).split()


def _train(
    variant: str, options: list[str], switches: list[str], folder: Path, arguments: list[str]
) -> dict[str, Any]:
    print(f"training: {variant}", file=sys.stderr)
    script, result = folder / "timed.py", folder / f"{variant}.json"
    script.write_bytes(Path(__file__).read_bytes())  # beside the fork's `megatron`
    command = [sys.executable, "-m", "megatron_kernels", "run", *options, script.name]
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", **os.environ, _RESULT: str(result)}
    paths = _TOOLS, _TOOLS.parent / "tests/forks", environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    if accelerator_type() == "cpu":
        # The counter sees our ops on the torch backend, and nothing inside TorchScript.
        environment.update(MEGATRON_KERNELS_BACKEND="torch", PYTORCH_JIT="0")
        switches = [*switches, "--distributed-backend=gloo"]
    done = subprocess.run(
        [*command, *arguments, *switches],
        cwd=folder,
        env=environment,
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

    kinds = [
        [f"  {kind}", *(f"{run['kinds'].get(kind, 0):.1f}" for run in runs)]
        for kind in _KINDS
        if any(kind in run["kinds"] for run in runs)
    ]
    counts = [
        row("launches", "launches", "d"),
        row("  of ours", "our_launches", "d"),
        row("peak memory, GiB", "peak_gib", ".1f"),
    ]
    if "floor_ms" in runs[0]:
        title = "No GPU: counted and not timed. The floor is at an H200's copy and matrix rates."
        rows = [row("floor, ms", "floor_ms", ".1f"), *kinds, row("GB moved", "gb", ".1f"), *counts]
        rows.append(row("largest square tensor's side", "largest_square", "d"))
        return f"{title}\n\n{output.table(['', *results], rows)}"
    rows = [
        row("step, ms (median)", "step_ms", ".1f"),
        ["speed-up", *(f"{runs[0]['step_ms'] / run['step_ms']:.2f}" for run in runs)],
        row("kernels, ms", "kernel_ms", ".1f"),
        *kinds,
        row("host, ms (profiled)", "host_ms", ".1f"),
        *counts,
        row("last loss", "loss", ".4f"),
    ]
    title = f"{runs[0]['device']}, torch {torch.__version__}, backend {runs[0]['backend']}"
    return f"{title}\n\n{output.table(['', *results], rows)}"


def _training_module() -> Any:
    is_megatron_lm = Path("megatron/training").is_dir()
    return importlib.import_module("megatron.training" + ".training" * is_megatron_lm)


def measure(result: Path) -> None:
    """In the training process: times each step after the warm-up, and profiles the last."""
    training = _training_module()
    train_step, get_args = training.train_step, training.get_args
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
    # A range such as the optimizer's step is mirrored on the device, over its kernels.
    on_host = {e.name for e in events if e.device_type == DeviceType.CPU}
    work = [(e.name, e.time_range.elapsed_us() / 1e3) for e in events if e.name not in on_host]
    blocking = re.compile(r"^(cuda|hip|ze|ur)\w*(Synchronize|Memcpy|Wait|Finish)")
    waited = sum(e.self_cpu_time_total for e in events if blocking.match(e.name))
    kinds = _by_kind(work)
    return outcome, {
        "kernel_ms": sum(kinds.values()),
        "kinds": kinds,
        "host_ms": meter.times_ms[-1] - waited / 1e3,
        "launches": len(work),
        "our_launches": ops.launch_counts.total() - before,
    }


def _by_kind(work: Iterable[tuple[str, float]]) -> dict[str, float]:
    kinds: dict[str, float] = collections.defaultdict(float)
    for name, ms in work:
        kinds[next(k for k, words in _KINDS.items() if re.search(words, name, re.I))] += ms
    return kinds


def count(result: Path) -> None:
    """In the training process: counts the second step. The first makes the optimizer's state."""
    import observed  # which sends the fork down its GPU branches
    import step_counter

    observed.do_without_gpu()
    if Path("megatron/core/sequence_parallel").is_dir():  # deepspeedai's
        observed.pretend("cuda")
    training = _training_module()
    counter, train_step, steps = step_counter.Counter(), training.train_step, itertools.count(1)
    step_counter.use_gpu_kernels(counter)
    if router := sys.modules.get("megatron.core.transformer.moe.router"):
        step_counter.route_evenly(router.TopKRouter)

    def counted(*args: Any, **kwargs: Any) -> Any:
        counter.restart()
        outcome = train_step(*args, **kwargs)
        if next(steps) == 1:
            return outcome
        tallies = counter.tallies
        kinds = _by_kind((name, tally.seconds * 1e3) for name, tally in tallies.items())
        figures = {
            "floor_ms": sum(kinds.values()),
            "kinds": kinds,
            "gb": sum(tally.bytes for tally in tallies.values()) / 1e9,
            "launches": sum(tally.launches for tally in tallies.values()),
            "our_launches": sum(t.launches for name, t in tallies.items() if "megatron" in name),
            "peak_gib": counter.peak_bytes / 2**30,
            "largest_square": counter.largest_square,
        }
        result.write_text(json.dumps(figures))
        raise SystemExit

    training.train_step = counted
    with counter:
        runpy.run_path("pretrain_gpt.py", run_name="__main__")


if __name__ == "__main__":
    if _RESULT not in os.environ:
        main()
    else:
        (count if accelerator_type() == "cpu" else measure)(Path(os.environ[_RESULT]))
