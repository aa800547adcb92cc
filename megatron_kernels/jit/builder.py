"""Finds libraries in the cache, and shares out the work of building the missing ones."""

import contextlib
import ctypes
import os
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_kernels import messages, settings
from megatron_kernels.errors import BuildError
from megatron_kernels.jit import ninja
from megatron_kernels.jit.cache import Entry
from megatron_kernels.jit.compiler import Compiler
from megatron_kernels.jit.files import library_root
from megatron_kernels.jit.recipe import Recipe, Source

Progress = Callable[[int, int], None]

_MAX_LOCKS = 256  # each is an open file, and 1024 is a common limit
_MAX_NAMED = 40  # in the command that a miss suggests; a training job needs fewer


def build(
    recipe: Recipe, sources: Sequence[Source], progress: Progress | None = None
) -> list[Path]:
    """Returns an intact library for each source, compiled if need be.

    `progress` is called with (done, total).
    """
    found = _provide(recipe, sources, progress)
    return [found[source][0] for source in sources]


def load(recipe: Recipe, source: Source) -> ctypes.CDLL:
    for path in _provide(recipe, [source])[source]:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            failure = error
    raise BuildError(
        f"cannot load {source.label} for {recipe.target}: {failure}\n"
        "Build it on this system, with a compiler that matches the libraries that PyTorch has "
        f"loaded, and keep the cache ({settings.CACHE}) on a file system that allows execution."
    )


def _provide(
    recipe: Recipe, sources: Sequence[Source], progress: Progress | None = None
) -> dict[Source, list[Path]]:
    """Returns one or more usable libraries for each source, or raises BuildError.

    The current compiler's library is preferred, so that changing the compiler takes effect. Where
    nothing can be built, as on a compute node with no compiler, any compiler's library will do.
    """
    root = library_root()
    entries = {s: Entry(root, recipe.target, s.label, recipe.key(s)) for s in sources}
    for entry in entries.values():
        entry.check_private()
    found: dict[Source, list[Path]] = {}
    try:
        compiler = recipe.find_compiler()
        for source, entry in entries.items():
            if entry.is_whole(path := entry.library(compiler.identity)):
                found[source] = [path]
        missing = {source: entry for source, entry in entries.items() if source not in found}
        if missing:
            _check_can_build(recipe, compiler, list(missing.values()))
    except BuildError as obstacle:
        for source, entry in entries.items():
            if source not in found:
                found[source] = [path for path in entry.libraries() if entry.is_whole(path)]
        if missing := {source: entries[source] for source in entries if not found[source]}:
            raise _miss(recipe, missing, obstacle) from None
        return found

    def finished(source: Source) -> None:
        found[source] = [entries[source].library(compiler.identity)]
        if progress:
            progress(len(found), len(entries))

    _build_missing(recipe, compiler, missing, finished)
    return found


def _check_can_build(recipe: Recipe, compiler: Compiler, entries: Sequence[Entry]) -> None:
    if settings.flag(settings.NO_JIT):
        raise BuildError(f"{settings.NO_JIT} forbids compiling. Unset it, or build ahead of time.")
    ninja.find_ninja()
    library_root(create=True)
    for entry in entries:
        entry.create()
    if recipe.check_compiler:
        recipe.check_compiler(compiler)


def _miss(recipe: Recipe, missing: dict[Source, Entry], obstacle: BuildError) -> BuildError:
    entry = next(iter(missing.values()))
    if entry.libraries():
        state = f"is damaged in the cache at {entry.root}"
    elif os.path.exists(entry.root) and not os.access(entry.root, os.X_OK):
        state = f"may be in the cache at {entry.root}, which is private to another user"
    elif entry.has_other_builds():
        state = (
            f"is in the cache at {entry.root} only for other sources, another torch or CPU, "
            "or other compiler options"
        )
    else:
        state = f"is not in the cache at {entry.root}"
    lines = [f"{entry.label} for {entry.target} {state}, and cannot be built:", str(obstacle)]
    if names := [source.name for source in missing if source.name]:
        if len(names) > _MAX_NAMED:
            names, what = names[:1], f"this one of the {len(names)} that are missing"
        else:
            what = "it" if len(names) == 1 else f"the {len(names)} that are missing"
        lines.append(
            f"With this torch and cache, on a node that has the compiler, this builds {what}: "
            f"`{recipe.build_command} {shlex.join(names)}`"
        )
    return BuildError("\n".join(lines))


def _build_missing(
    recipe: Recipe,
    compiler: Compiler,
    missing: dict[Source, Entry],
    finished: Callable[[Source], None],
) -> None:
    """Compiles, in batches, what nobody else is compiling, and waits a while for the rest."""
    timeout = settings.timeout()
    batch_size = min(8 * settings.max_jobs(), _MAX_LOCKS)
    last_progress = time.monotonic()
    pause = 0.05
    said: set[str] = set()

    def say_once(verb: str, sources: Sequence[Source], rest: str) -> None:
        if verb not in said:
            said.add(verb)
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            what = f"{sources[0].label}{more} for {recipe.target}"
            messages.say(f"megatron_kernels: {verb} {what}{rest}\n")

    def done(source: Source, code: bytes | None = None) -> None:
        nonlocal last_progress
        entry = missing.pop(source)
        if code is not None:
            entry.publish(compiler.identity, code)
        last_progress = time.monotonic()
        finished(source)

    impatient = False
    while missing:
        if not impatient and time.monotonic() - last_progress > timeout:
            impatient = True
            say_once("gave up waiting for", list(missing), f" after {timeout} s")
        with contextlib.ExitStack() as locks:
            batch: list[Source] = []
            for source, entry in list(missing.items()):
                with contextlib.ExitStack() as lock:
                    ours = entry.claim(lock) or impatient
                    # Look after locking: the last holder may have published a moment ago.
                    if entry.is_whole(entry.library(compiler.identity)):
                        done(source)
                    elif ours:
                        batch.append(source)
                        locks.push(lock.pop_all())
                if len(batch) == batch_size:
                    break
            if batch:
                say_once("compiling", batch, f" with {os.path.basename(compiler.command[0])}")
                ninja.compile_all(recipe, compiler, batch, done)
            elif missing:
                say_once("waiting for another process to compile", list(missing), "")
                time.sleep(pause)
                pause = min(1.5 * pause, 2.0)  # thousands of ranks may be polling one file server
