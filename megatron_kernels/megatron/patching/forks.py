"""Which Megatron `import megatron` would find."""

import importlib.util
import sys
from pathlib import Path

# For each fork, a file under megatron/ and a phrase in it. A fork comes before the one that it was
# forked from, whose files it also has.
FORKS = {
    "argonne-lcf": ("training_log_alcf.py", ""),
    "deepspeedai": ("core/sequence_parallel/cross_entropy.py", ""),
    "TurkuNLP": ("arguments.py", "--no-layer-norm-fusion"),
    "bigscience-workshop": ("model/glu_activations.py", ""),
}


def folders(package: str = "megatron") -> list[Path]:
    """Returns a package's folders. megatron-core makes a namespace, which may have several."""
    loaded = sys.modules.get(package)
    spec = loaded.__spec__ if loaded else importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def fork_on_path() -> bool:
    """Whether `megatron` is laid out as a Megatron-DeepSpeed checkout, known or not."""
    return any((f / "__init__.py").is_file() and (f / "fused_kernels").is_dir() for f in folders())


def is_megatron_lm() -> bool:
    """Whether `megatron` has Megatron-LM's training loop, as its checkouts and newer wheels do."""
    return any((folder / "training/training.py").is_file() for folder in folders())


def family() -> str:
    """Returns the name of the folder that has the patches for this Megatron."""
    if not fork_on_path():
        return "core"
    return "bigscience" if (folders()[0] / "mpu/layers.py").is_file() else "deepspeedai"


def current() -> str | None:
    for fork, (path, phrase) in FORKS.items() if fork_on_path() else ():
        file = folders()[0] / path
        if file.is_file() and phrase.encode() in file.read_bytes():
            return fork
    return None


def name() -> str:
    if fork := current():
        return f"{fork}/Megatron-DeepSpeed"
    if unknown_checkout():
        return "not one that is known"
    version = getattr(sys.modules.get("megatron.core"), "__version__", "")
    return f"{'Megatron-LM, ' * is_megatron_lm()}megatron-core {version}".strip()


def unknown_checkout() -> str | None:
    """Returns a warning of what is done with a checkout that is no known fork, or else None."""
    if current() or is_megatron_lm():
        return None
    known = ", ".join(FORKS)
    if fork_on_path():
        return (
            f"{folders()[0]} is not a fork that this package knows ({known}). Only code that is "
            "the same as in one of those is replaced; check with `megatron-kernels verify`"
        )
    for folder in folders():
        others = [p.name for p in sorted(folder.glob("*")) if (p / "__init__.py").is_file()]
        if left := [f"megatron.{other}" for other in others if other != "core"]:
            return (
                f"{folder} is not a fork that this package knows ({known}). Only "
                f"megatron.core gets the kernels. Left as they are: {', '.join(left)}"
            )
    return None
