"""Fused training kernels for Megatron-DeepSpeed and Megatron-LM."""

import argparse
import ast
import contextlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import megatron_kernels
from megatron_kernels import messages
from megatron_kernels.cli import output
from megatron_kernels.errors import MegatronKernelsError, SettingError

PROGRAM = "megatron-kernels"
# Each is a module beside this one, with a docstring, add_arguments(parser) and run(args) -> int.
COMMANDS = ("demo", "run", "verify", "report", "info", "test", "build", "bench", "cache")
_LOCAL_RANK = ("--local_rank", "--local-rank")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows the command is not shown to this parser: `run` passes it to a script untouched.
    end = next((i + 1 for i, word in enumerate(words) if word in COMMANDS), len(words))
    is_script = words[end - 1 : end] == ["run"]  # its stdout is its own, tracebacks included
    try:
        with contextlib.nullcontext() if is_script else output.checked_stdout():
            return _run(words[:end], words[end:])
    except MegatronKernelsError as error:
        messages.say(f"{PROGRAM}: error: {error}\n")
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        if is_script:
            raise
        return 141


def _run(up_to_command: Sequence[str], rest: Sequence[str]) -> int:
    top = _top_parser()
    args = top.parse_args(up_to_command)
    if args.help or args.command is None:
        print(top.format_help() + _command_list())
        return 0 if args.help else 2
    command_parser(args.command).parse_args(rest, namespace=args)
    status: int = importlib.import_module(f"{__package__}.{args.command}").run(args)
    return status


def command_parser(command: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"{__package__}.{command}")
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    rare = [each.option_strings[0] for each in parser._actions if each.help == argparse.SUPPRESS]
    if rare:
        parser.epilog = f"Seldom needed, and described in docs/reference.md: {', '.join(rare)}"
    return parser


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description=__doc__,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help and exit")
    parser.add_argument(
        "--version", action="version", version=f"{PROGRAM} {megatron_kernels.__version__}"
    )
    # The deepspeed launcher puts this before the arguments of the module that it starts.
    parser.add_argument(*_LOCAL_RANK, type=int, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs="?", choices=COMMANDS, help=argparse.SUPPRESS)
    return parser


def _command_list() -> str:
    """Returns the help's list of commands, read from their sources so that none is imported."""
    lines = ["", "commands:"]
    for command in COMMANDS:
        source = Path(__file__).with_name(f"{command}.py").read_bytes()
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        lines.append(f"  {command:<10}  {summary}")
    return "\n".join([*lines, "", f"See `{PROGRAM} COMMAND --help` for a command's options."])
