"""Compiles a batch of sources with ninja, in a private temporary folder.

The folder gets a copy of the very bytes that were hashed, so an edit during a build cannot put
new code under an old key. Commands then name only relative paths, which matters because nvcc
passes its arguments through a shell of its own.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from megatron_kernels import messages, settings
from megatron_kernels.errors import BuildError
from megatron_kernels.jit.compiler import Compiler
from megatron_kernels.jit.files import library_root
from megatron_kernels.jit.recipe import Recipe, Source

_HEADERS = Path("csrc")
_SHOWN_LINES = 12
# ninja prints the failed output's name, its command, and what the command printed.
_FAILURE = re.compile(r"FAILED: .*?(\d+)\.so.*\n.*\n([\s\S]*?exit status \d+)$", re.MULTILINE)
_NO_ROOM = "Make room in the temporary folder, or set TMPDIR to another one."


def find_ninja() -> str:
    """Returns the path of ninja, preferring the one that was installed with this package."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not found:
        raise BuildError("ninja was not found. Install it with `pip install ninja`")
    return os.path.abspath(found)


def compile_all(
    recipe: Recipe,
    compiler: Compiler,
    sources: Sequence[Source],
    finished: Callable[[Source, bytes], None],
) -> None:
    """Compiles the sources, and hands each library to `finished` as soon as it is linked.

    A later failure then loses no work.
    """
    try:
        with _build_folder() as folder:
            _write_sources(folder, recipe, sources)
            (folder / "build.ninja").write_bytes(_build_file(recipe, compiler, len(sources)))
            if settings.debug():
                messages.say(_commands(folder, recipe, compiler, sources))
            _run(folder, recipe, compiler, sources, finished)
    except OSError as error:
        raise BuildError(f"cannot compile in a temporary folder: {error}. {_NO_ROOM}") from None


@contextlib.contextmanager
def _build_folder() -> Iterator[Path]:
    if settings.debug():  # it stays, since the line information refers to it
        yield Path(tempfile.mkdtemp(prefix="sources-", dir=library_root()))
        return
    with tempfile.TemporaryDirectory(
        prefix="megatron_kernels-", ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def _write_sources(folder: Path, recipe: Recipe, sources: Sequence[Source]) -> None:
    headers: dict[str, bytes] = {}
    for index, source in enumerate(sources):
        (folder / f"{index}{recipe.suffix}").write_bytes(source.text.encode())
        headers |= recipe.headers.used_by(source.text)
    for name, contents in headers.items():
        path = folder / _HEADERS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


def _arguments(recipe: Recipe, compiler: Compiler) -> tuple[list[str], list[str]]:
    """Returns the parts of the command that go before and after the source and output files."""
    return (
        [*compiler.command, *recipe.flags, *recipe.headers.include_flags(_HEADERS)],
        [*recipe.link_flags, *compiler.link_flags],
    )


def _commands(folder: Path, recipe: Recipe, compiler: Compiler, sources: Sequence[Source]) -> str:
    """A batch's commands, as lines that can be pasted into a shell."""
    before, after = _arguments(recipe, compiler)
    variables = {**recipe.variables, **compiler.environment}
    prefix = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    lines = [f"cd {shlex.quote(str(folder))}"]
    for index, source in enumerate(sources):
        words = [*before, f"{index}{recipe.suffix}", "-o", f"{index}.so", *after]
        lines.append(f"{prefix}{shlex.join(words)}  # {source.label}")
    return "\n".join(lines) + "\n"


def _build_file(recipe: Recipe, compiler: Compiler, count: int) -> bytes:
    command, link = map(_quote, _arguments(recipe, compiler))
    lines = [
        "rule library",
        # N.so appears only when it is whole. Messages go down a pipe, as the disk may be full.
        f"  command = {command} $in -o $out.tmp {link} && mv $out.tmp $out"
        " || { echo exit status $$?; exit 1; }",
        *(f"build {index}.so: library {index}{recipe.suffix}" for index in range(count)),
    ]
    return os.fsencode("\n".join(lines) + "\n")


def _quote(words: Sequence[str]) -> str:
    """Quotes for the shell, then for ninja."""
    quoted = shlex.join(words)
    if "\n" in quoted or "\r" in quoted:
        raise BuildError(f"ninja cannot run {quoted!r}. Use a path with no line break in it")
    return quoted.replace("$", "$$")


def _run(
    folder: Path,
    recipe: Recipe,
    compiler: Compiler,
    sources: Sequence[Source],
    finished: Callable[[Source, bytes], None],
) -> None:
    timeout = settings.timeout()
    pending = {folder / f"{index}.so": source for index, source in enumerate(sources)}
    process = subprocess.Popen(
        [find_ninja(), "-j", str(settings.max_jobs())],
        cwd=folder,
        # The compiler's own temporary files go with the folder, and its messages are searched.
        env={**recipe.environment(compiler), "TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        # If we are killed, ninja's next write to this pipe ends it too.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        output = None
        last_progress = time.monotonic()
        while output is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=0.1)[0]
            for path in [path for path in pending if path.exists()]:
                finished(pending.pop(path), path.read_bytes())
                last_progress = time.monotonic()
            if output is None and time.monotonic() - last_progress > timeout:
                raise compiler.error(
                    f"finished nothing for {recipe.target} in {timeout} s and was stopped.",
                    f"If this machine is just slow, raise {settings.TIMEOUT} or lower MAX_JOBS.",
                )
    finally:
        _stop(process)
    if pending:
        source, log = next(iter(pending.values())), output.decode(errors="replace")
        if failure := _FAILURE.search(log):
            source, log = sources[int(failure[1])], failure[2]
        shown = log if settings.debug() else _excerpt(log)
        raise compiler.error(
            f"could not compile {source.label} for {recipe.target}:\n{shown}",
            _NO_ROOM if re.search("No space left|quota exceeded", log) else "",
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    # Asked politely, ninja stops its compilers too.
    for end in (process.terminate, process.kill):
        if process.poll() is None:
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=5)


def _excerpt(log: str) -> str:
    """Returns a screenful of a log from its first error, which mostly causes the rest."""
    lines = log.strip().splitlines()
    errors = (i for i, line in enumerate(lines) if re.search(r"\b(error|fatal)\b", line, re.I))
    start = max(0, min(next(errors, len(lines)) - 2, len(lines) - _SHOWN_LINES))
    shown = [line[:400].rstrip() for line in lines[start : start + _SHOWN_LINES]]
    if hidden := len(lines) - len(shown):
        shown.append(f"({hidden} more lines)")
    return "\n".join(f"    {line}" for line in shown)
