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
from megatron_kernels.megatron.patching import Options

_OUR_OPTIONS = (
    *("--attention", "--disable", "--enable", "--trust", "--workers"),
    *("--steps", "--no-fp32", "--json"),  # verify's
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--attention",
        type=str.lower,
        choices=megatron.ATTENTIONS,
        help="auto (the default) takes a fused kernel where one passes its trial, and else our "
        "softmax; sdpa insists on the first",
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
        help=f"add patches that are off by default: {', '.join(megatron.OPT_IN)}; for a "
        f"checkpoint with no record: {', '.join(megatron.FOLLOWING)}",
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
    prepare(args)
    megatron.start(options(args))
    start_script(args)
    return 0


def options(args: argparse.Namespace) -> Options:
    return megatron.options_for(args.attention, args.disable, args.enable, args.trust)


def prepare(args: argparse.Namespace) -> Path:
    """Checks the command, and returns the script, beside which `import` now looks first."""
    args.script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not args.script:
        raise SettingError("name the script, as in `megatron-kernels run pretrain_gpt.py`")
    script = Path(args.script[0])
    if not script.is_file():
        raise SettingError(f"there is no script {args.script[0]!r} in {Path.cwd()}; give its path")
    sys.path.insert(0, str(script.resolve().parent))  # as `python script` does
    return script


def start_script(args: argparse.Namespace) -> None:
    if (session := megatron.installed()) and "launcher" not in session.off:
        devices.export_job()
    if args.workers:
        multiprocessing.set_start_method(args.workers, force=True)

    # The deepspeed launcher meant this for the script, and put it before our command.
    local_rank, (script, *arguments) = getattr(args, "local_rank", None), args.script
    sys.argv = [script, *([] if local_rank is None else [f"--local_rank={local_rank}"]), *arguments]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        names = [word.partition("=")[0] for word in arguments]
        if stop.code == 2 and (ours := [name for name in names if name in _OUR_OPTIONS]):
            raise SettingError(
                f"the script refused its arguments. {ours[0]} is an option of megatron-kernels, "
                f"so put it before {script}"
            ) from None
        raise
