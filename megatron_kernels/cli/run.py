"""Train with an unmodified Megatron-DeepSpeed or Megatron-LM on these kernels.

  megatron-kernels run pretrain_gpt.py ARGUMENTS
  torchrun --nproc-per-node 8 -m megatron_kernels run pretrain_gpt.py ARGUMENTS
  deepspeed --module megatron_kernels run pretrain_gpt.py ARGUMENTS
  srun megatron-kernels run pretrain_gpt.py ARGUMENTS          (or mpiexec)

Options of this command come before the script. All that follows it is the script's.
"""

import argparse
import multiprocessing
import runpy
import sys
from pathlib import Path

from megatron_kernels import megatron
from megatron_kernels.distributed import devices
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron import dry_run
from megatron_kernels.megatron.patching import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--attention",
        type=str.lower,
        choices=("softmax", "sdpa"),
        default="softmax",
        help="sdpa is torch's fused attention, which stores no scores (default: softmax)",
    )
    parser.add_argument(
        "--workers",
        type=str.lower,
        choices=("fork", "spawn"),
        help=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--disable",
        action="append",
        default=[],
        metavar="PATCHES",
        help="leave out patches, by their names in the summary; `kernels` is all our kernels",
    )
    parser.add_argument(
        "--enable",
        action="append",
        default=[],
        metavar="PATCHES",
        help=f"add patches that are off by default: {', '.join(megatron.OPT_IN)}",
    )
    parser.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="PATCHES",
        help=argparse.SUPPRESS,
    )
    # One argument, since argparse would drop a `--` that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise SettingError("name the script to run, as in `megatron-kernels run pretrain_gpt.py`")
    script, *arguments = words
    if not Path(script).is_file():
        raise SettingError(f"there is no script {script!r} in {Path.cwd()}; give its path")

    sys.path.insert(0, str(Path(script).resolve().parent))  # as `python script` does
    sdpa = ["sdpa"] if args.attention == "sdpa" else []
    megatron.install(disable=args.disable, enable=args.enable + sdpa, trust=args.trust)
    dry_run.check_script()
    if "launcher" not in record.off:
        devices.export_job()
    if args.workers:
        multiprocessing.set_start_method(args.workers, force=True)

    # The deepspeed launcher meant this for the script, and put it before our command.
    local_rank = getattr(args, "local_rank", None)
    sys.argv = [script, *([] if local_rank is None else [f"--local_rank={local_rank}"]), *arguments]
    runpy.run_path(script, run_name="__main__")
    return 0
