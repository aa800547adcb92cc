"""Turns source text into loaded shared libraries, through a cache that many processes share.

This package knows nothing of kernels or vendors. docs/cluster.md describes its guarantees.

A library is kept as kernels/<backend>-<arch>/<label>-<key>/<compiler>.so. The key is a hash of the
source, the headers that it can include, the flags and the variables that add to them, the target,
the CPU architecture, and the release of CUDA, ROCm or oneAPI that torch was built with. No path or
date is in it, so touching or moving the sources rebuilds nothing.

The compiler is not in the key, because a node that has none could not work it out. It names the
file instead, by a hash of its executable's size and first pages.

ninja compiles a copy of the hashed bytes in a private temporary folder. The result gets a checksum
that covers its key, is synced to disk, and then gets its final name in one step. The lock beside
it is an flock, which ends with its process, and serves only to save duplicate work.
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
