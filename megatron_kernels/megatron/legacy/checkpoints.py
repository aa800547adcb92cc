"""Loading a checkpoint on a current DeepSpeed."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Patch, Plan


def _plan_bf16(plan: Plan, engine: ModuleType) -> None:
    """Makes DeepSpeed load its bf16 optimizer's shards, which without ZeRO it only writes."""
    load = engine.DeepSpeedEngine._load_checkpoint
    if patching.contains(load, "self.zero_optimization() or self.bfloat16_enabled()"):
        return  # an older DeepSpeed, which reads them
    patching.expect(load, "has_zero_optimizer_state = self.zero_optimization() if")
    patching.expect(load, "load_optimizer_states=True", "load_module_only=False")
    bf16_optimizer = engine.BF16_Optimizer

    def load_with_shards(
        original: Callable[..., Any], self: Any, folder: str, tag: str, **options: Any
    ) -> Any:
        if self.zero_optimization() or not isinstance(self.optimizer, bf16_optimizer):
            return original(self, folder, tag, **options)
        path, state = original(self, folder, tag, **{**options, "load_optimizer_states": False})
        if path is None:
            return path, state
        resumes = options.get("load_optimizer_states", True) and not options.get("load_module_only")
        if resumes or self.load_universal_checkpoint():
            self._load_zero_checkpoint(folder, tag, load_optimizer_states=resumes)
        else:
            self.optimizer.refresh_fp32_params()  # or the first step would undo the load
        if self.load_universal_checkpoint():
            self.optimizer.update_lp_params()
        return path, state

    def state_with_shapes(original: Callable[..., Any], self: Any, *args: Any) -> Any:
        state = original(self, *args)
        if isinstance(self.optimizer, bf16_optimizer) and state["param_shapes"] is None:
            state["param_shapes"] = self._get_zero_param_shapes()  # the converters need them
        return state

    plan.wrap(engine.DeepSpeedEngine, "_load_checkpoint", load_with_shards)
    if hasattr(engine.DeepSpeedEngine, "_common_checkpoint_state"):
        plan.wrap(engine.DeepSpeedEngine, "_common_checkpoint_state", state_with_shapes)


PATCHES = (Patch("bf16-resume", "deepspeed.runtime.engine", _plan_bf16),)
