"""megatron-core's optimizer where it has no apex: fused Adam, clipping, and resuming."""

from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron.environment import apex
from megatron_kernels.megatron.patching import Function, Fusion, Patch, Plan, Session

NAME, _PACKAGE = "optimizer", "megatron.core.optimizer"
_TORCHS = (torch.optim.Adam, torch.optim.AdamW)
_LARGEST = 2**31 - 1  # elements; up to torch 2.8, the fused kernel overruns a larger tensor


class FusedSteps:
    """Makes torch's Adam fused during each step only, so that checkpoints are unchanged.

    The fused kernel wants the step counts on the GPU, and core wants them on the host. They are
    advanced in both places, since copying them back would wait for the GPU.
    """

    def __init__(self, session: Session, optimizer: torch.optim.Optimizer) -> None:
        self._session = session
        # Each group, with its own `fused`, and its weights' step counts.
        self._changed: list[tuple[dict[str, Any], Any, dict[torch.Tensor, float]]] = []
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    def _before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if _can_be_fused(optimizer, group):
                self._session.use(NAME)
                state = optimizer.state
                counts = {p: float(state[p]["step"]) for p in group["params"] if state.get(p)}
                self._changed.append((group, group.get("fused"), counts))
                group["fused"] = True
                for count in set(counts.values()):  # of which there is usually one
                    weights = [p for p in counts if counts[p] == count]
                    steps = weights[0].new_full((len(weights),), count, dtype=torch.float32)
                    for weight, step in zip(weights, steps.unbind(), strict=True):
                        state[weight]["step"] = step

    def _after(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        while self._changed:
            group, group["fused"], counts = self._changed.pop()
            for weight in filter(optimizer.state.get, group["params"]):
                count = counts.get(weight, 0.0) + (weight.grad is not None)
                optimizer.state[weight]["step"] = torch.tensor(count, device="cpu")


def _can_be_fused(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    is_unchosen = not any(map(group.get, ("fused", "foreach", "capturable", "differentiable")))
    is_plain = all(
        type(p) in (torch.Tensor, torch.nn.Parameter)
        and p.numel() <= _LARGEST
        and _is_contiguous(p, optimizer.state.get(p, {}))
        for p in group["params"]
    )
    return is_unchosen and is_plain and len({p.device for p in group["params"]}) == 1


def _is_contiguous(weight: torch.Tensor, state: dict[str, Any]) -> bool:
    """Returns whether a weight, its gradient and its state are all contiguous.

    The fused kernel pairs their elements by address, and on a CPU does not check their strides.
    """
    tensors = (weight, weight.grad, *state.values())
    return all(each.is_contiguous() for each in tensors if isinstance(each, torch.Tensor))


def _initialize(session: Session, theirs: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    theirs(self, *args, **kwargs)
    if type(self.optimizer) in _TORCHS:
        FusedSteps(session, self.optimizer)


def _plan_clipping(plan: Plan, utilities: ModuleType) -> None:
    """Replaces core's norm and scaling of gradients, which wait for the device for every tensor."""
    plan.expect_known(utilities, "local_multi_tensor_l2_norm", "local_multi_tensor_scale")

    def scale(chunk: int, flag: Any, lists: Any, factor: float) -> None:
        apex.scale_each(lists[0], lists[1], factor)

    plan.set(utilities, "local_multi_tensor_l2_norm", apex.multi_tensor_l2norm)
    plan.set(utilities, "local_multi_tensor_scale", scale)


def _state_dict(theirs: Function, self: Any) -> Any:
    """Gives a new Adam a state of zeros. Core reads the state before a load, and needs one."""
    adam = self.optimizer
    if type(adam) in _TORCHS and not adam.state:
        for weight in (weight for group in adam.param_groups for weight in group["params"]):
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weight] = {"step": torch.tensor(0.0), **moments}
    return theirs(self)


def _load_state_dict(theirs: Function, self: Any, state_dict: Any) -> None:
    """Gives each weight the saved step count, in a tensor of its own.

    Core shares one tensor, which Adam would advance once for each weight. Some versions then
    overwrite it with the count from before the load, so that bias correction starts anew.
    """
    groups = state_dict.get("optimizer", {}).get("param_groups", ())
    saved = {group["step"] for group in groups if "step" in group}
    theirs(self, state_dict)
    if type(self.optimizer) in _TORCHS and saved:
        (count,) = saved  # core has checked that there is only one
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(float(count))


def _get_shards(theirs: Function, self: Any, weight: torch.Tensor) -> Any:
    """Leaves the step count out of a weight's state. Some versions take it for a shard, and crash.

    Core saves the count with the parameter groups.
    """
    shards = theirs(self, weight)
    if type(self.optimizer) in _TORCHS:
        return {name: shard for name, shard in shards.items() if name != "step"}
    return shards


@torch.no_grad()  # in fp32, core 0.19 copies into a view of the weight itself
def _set_shards(theirs: Function, self: Any, weight: torch.Tensor, shards: Any) -> None:
    """Loads a weight's state, and keeps its step count, which core would look for in `shards`."""
    if type(self.optimizer) in _TORCHS:
        group, place = self.model_param_group_index_map[weight]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][place]]
        shards = {**shards, "step": state["step"]}
    theirs(self, weight, shards)


def _plan_resume(plan: Plan, module: ModuleType) -> None:
    if module.HAVE_APEX_OR_TE:
        return
    optimizer = module.DistributedOptimizer
    plan.wrap(optimizer, "state_dict", _state_dict)
    plan.wrap(optimizer, "load_state_dict", _load_state_dict)
    if hasattr(optimizer, "_get_main_param_and_optimizer_states"):  # which core 0.10 lacks
        plan.wrap(optimizer, "_get_main_param_and_optimizer_states", _get_shards)
        plan.wrap(optimizer, "_set_main_param_and_optimizer_states", _set_shards)


PATCHES = (
    Patch("adam-resume", f"{_PACKAGE}.distrib_optimizer", _plan_resume),
    Fusion.forwarding(NAME, f"{_PACKAGE}.optimizer", "MegatronOptimizer.__init__", _initialize),
    Fusion(NAME, "megatron.core.utils", _plan_clipping),
)
