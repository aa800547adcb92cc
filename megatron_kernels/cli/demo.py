"""Train a small megatron-core model with and without the kernels, and compare the two runs.

It needs no data and no option. With no NVIDIA or AMD GPU, the kernels run in an emulator. If
megatron-core is missing, pip fetches it into MEGATRON_KERNELS_TOOLCHAINS.
"""

import argparse
import contextlib
import sys
import warnings

import torch

from megatron_kernels import backends, distributed, megatron
from megatron_kernels.cli import output
from megatron_kernels.demo import setup, training
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.startup import summary

_LARGEST_GAP = 0.02  # between the two runs' losses, as a fraction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, help="steps of each run (default: 200; on a CPU, 60)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if args.steps is not None and args.steps < 1:
        raise SettingError(f"--steps is {args.steps}; it must be 1 or more")
    has_gpu = torch.cuda.is_available()
    size = training.ON_GPU if has_gpu else training.ON_CPU
    size = size._replace(steps=args.steps or size.steps)
    setup.find_core()
    emulated = contextlib.nullcontext() if has_gpu else backends.use_backend("cuda-emulated")
    with emulated, contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="megatron[.]")  # of what core does not find
        session = megatron.start(megatron.options_for(None, (), (), ()), prints_summary=False)
        device = _start_core(has_gpu)
        fused = training.train(size, device, True, output.Progress("with the kernels"))
        told = summary.so_far(session)
        session.close()
        unfused = training.train(size, device, False, output.Progress("without them"))
    torch.distributed.destroy_process_group()

    agree = abs(fused.last_loss / unfused.last_loss - 1) <= _LARGEST_GAP
    if args.json:
        output.print_json({"passed": agree, "fused": fused._asdict(), "unfused": unfused._asdict()})
    else:
        verdict = "The two runs agree." if agree else "The two runs DISAGREE. Please run `report`."
        print(told, _table(unfused, fused, has_gpu), verdict, sep="\n\n")
    return 0 if agree else 1


def _start_core(has_gpu: bool) -> torch.device:
    from megatron.core import parallel_state

    device = distributed.init(None if has_gpu else "gloo")
    if not has_gpu:
        setup.put_core_on_cpu()
    parallel_state.initialize_model_parallel()
    return device


def _table(unfused: training.Outcome, fused: training.Outcome, is_timed: bool) -> str:
    rows = [("first loss", "first_loss", ".4f"), ("last loss", "last_loss", ".4f")]
    rows += [("step, ms", "step_ms", ".1f"), ("peak memory, GiB", "peak_gib", ".2f")] * is_timed
    rows += [("launches of our kernels", "launches", "d")]
    cells = (
        [label, *(format(getattr(run, field), style) for run in (unfused, fused))]
        for label, field, style in rows
    )
    return output.table(["", "unfused", "fused"], cells)
