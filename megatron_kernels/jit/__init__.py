"""Turns source text into loaded shared libraries, through a cache that many processes share.

This package knows nothing of kernels or vendors. docs/cache.md describes its guarantees.
"""

from megatron_kernels.jit.builder import Progress, build, load
from megatron_kernels.jit.compiler import Compiler
from megatron_kernels.jit.files import cache_root, library_root, write_atomically
from megatron_kernels.jit.recipe import Headers, Recipe, Source, read_tree

__all__ = [
    "Compiler",
    "Headers",
    "Progress",
    "Recipe",
    "Source",
    "build",
    "cache_root",
    "library_root",
    "load",
    "read_tree",
    "write_atomically",
]
