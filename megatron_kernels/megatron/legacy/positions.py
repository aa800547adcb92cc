"""`fp32-positions` for rotary embedding.

In 16 bits the forks round positions: bf16 cannot tell 2044 from 2047. Mending that changes what a
checkpoint computes, so it is opt-in. bigscience/attention.py does the same for ALiBi.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Patch, Plan

MODULES = ("megatron.model.positional_embeddings", "megatron.model.rotary_pos_embedding")


def _construct(theirs: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    theirs(self, *args, **kwargs)
    self.exact_inv_freq = self.inv_freq.clone()  # no buffer, so never cast or loaded


def _exact_tables(theirs: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given, state = self.inv_freq, vars(self)
    source, version, twin = state.get("in_fp32", (None, None, None))
    if source is not given or version != given._version:
        # Frequencies that the user has changed, as for a longer context, are taken as they are.
        exact = self.exact_inv_freq.to(given.device)
        rounded = torch.isclose(given.float(), exact, rtol=2**-7, atol=2**-24)
        twin = patching.variant(self, inv_freq=exact.where(rounded, given.float()), in_fp32=None)
        state["in_fp32"] = given, given._version, twin
    tables = theirs(twin, *args, **kwargs)
    if precision := state.get("precision"):  # BigScience's rounds its tables only for bf16
        return tuple(table.to(precision) for table in tables)
    return tables


def casts_with_the_model(module: ModuleType | None) -> bool:
    return module is not None and patching.contains(module.RotaryEmbedding, "register_buffer(")


def confuses_tables_with_angles() -> bool:
    module = sys.modules.get(MODULES[1])
    return bool(module and patching.contains(module, "[base.cos(), base.sin()]", "freqs_.cos()"))


def _plan_rotary(plan: Plan, module: ModuleType) -> None:
    if casts_with_the_model(module):
        plan.expect_known(module, "RotaryEmbedding.forward")
        plan.wrap(module.RotaryEmbedding, "__init__", _construct)
        plan.wrap(module.RotaryEmbedding, "forward", _exact_tables)


PATCHES = tuple(Patch("fp32-positions", module, _plan_rotary) for module in MODULES)
