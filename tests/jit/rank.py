"""One process of a job: `rank.py HEADERS CODE` runs CODE with the names below at hand."""

import os
import sys
import types
from pathlib import Path

# Skips the package's __init__, so that a rank starts without spending seconds on torch.
package = sys.modules["megatron_kernels"] = types.ModuleType("megatron_kernels")
package.__path__ = [str(Path(__file__).resolve().parents[2] / "megatron_kernels")]

from megatron_kernels import jit  # noqa: E402
from megatron_kernels.errors import BuildError, MegatronKernelsError  # noqa: E402


def find_compiler():
    if not os.path.exists(os.environ["CXX"]):
        raise BuildError("there is no compiler here")
    return jit.Compiler((os.environ["CXX"],), remedy="Set CXX to another one.")


def recipe(target="host", runtime="", flags=()):
    flags = ("-fPIC", *flags)
    return jit.Recipe(target, headers, ".cpp", flags, ("-shared",), find_compiler, runtime=runtime)


def source(name):
    return jit.Source(name, f'#include "{name}.h"\nextern "C" int answer() {{ return VALUE; }}\n')


def answer(name="a", **options):
    return jit.load(recipe(**options), source(name)).answer()


headers = jit.Headers(Path(sys.argv[1]))
try:
    exec(sys.argv[2])
except MegatronKernelsError as error:
    sys.exit(f"{type(error).__name__}: {error}")
