"""Reaches a script's arguments as soon as they are parsed, before the fork acts on them."""

import argparse
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.patching import Function, importing, wrap


class _Parsed(BaseException):
    """Stops the script, with its arguments. It is no Exception, which the script might catch."""


def on_parsing(finder: importing.Finder, act: Callable[[argparse.Namespace], None]) -> None:
    """Has `act` called on the arguments of any Megatron that is imported through `finder`."""
    parse_known = argparse.ArgumentParser.parse_known_args

    def parse_and_act(*args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse_known(*args, **kwargs)
        act(parsed)
        return parsed, rest

    def parse_args(theirs: Function, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_act):
            return theirs(*args, **kwargs)

    for name in ("megatron.arguments", "megatron.training.arguments"):
        finder.after_import[name] = lambda module: wrap(module, "parse_args", parse_args)


def read(start_script: Callable[[], object]) -> argparse.Namespace:
    """Runs a script only until it has parsed its arguments, and returns them. It needs no GPU."""

    def stop(args: argparse.Namespace) -> None:
        raise _Parsed(args)

    def need_no_gpu(initialize: ModuleType) -> None:
        options = {"allow_no_cuda": True}
        wrap(initialize, "initialize_megatron", lambda f, *a, **k: f(*a, **k | options))

    with importing.Finder(is_last=True) as finder:
        on_parsing(finder, stop)
        for name in ("megatron.initialize", "megatron.training.initialize"):
            finder.after_import[name] = need_no_gpu
        try:
            start_script()
        except _Parsed as parsed:
            return parsed.args[0]
    raise SettingError(f"{sys.argv[0]} ended without parsing Megatron's arguments")
