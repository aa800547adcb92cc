"""apex's optimizers on torch's fused ones, with state that loads into apex's and back."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 2**30  # elements. Up to torch 2.8, the fused kernel overruns a tensor of 2**31 or more


class FusedAdam(torch.optim.Optimizer):
    """A stand-in for apex's FusedAdam, which is AdamW by default.

    Unlike torch's, its moments are fp32 and each group counts its steps.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        _refuse(
            "FusedAdam",
            bias_correction=not bias_correction,
            amsgrad=amsgrad,
            capturable=capturable,
            master_weights=master_weights,
        )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": True})
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none
        self._updated: dict[int, set[int]] = {}  # for each group, in its current step; by id

    def __getstate__(self) -> dict[str, Any]:
        options = {"adam_w_mode": self.adam_w_mode, "set_grad_none": self.set_grad_none}
        return {**super().__getstate__(), **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # load_state_dict ends here too
        self._updated = {}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                if key not in state_dict["state"]:
                    continue
                state = self.state[parameter]
                for name in _MOMENTS:
                    if state[name].dtype != torch.float32:  # torch rounded it to the parameter's
                        state[name] = state_dict["state"][key][name].to(parameter.device).float()
                    state[name] = state[name].contiguous()  # the fused kernel ignores strides
                if "step" in state:  # saved by torch's Adam, or DeepSpeed's
                    group["step"] = int(state.pop("step"))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._update(group, parameters)
        return loss

    def _count_step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        """Advances the group's step count, unless this call only continues the current step.

        ZeRO-3 calls `step` for each slice of a group, so a new step begins when a parameter recurs.
        """
        updated = self._updated.setdefault(id(group), set())
        if not updated or not updated.isdisjoint(map(id, parameters)):
            group["step"] = int(group.get("step", 0)) + 1
            updated.clear()
        updated.update(map(id, parameters))

    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
        self._count_step(group, parameters)
        masters = [p.detach().float().contiguous() for p in parameters]
        for parameter, master in zip(parameters, masters, strict=True):
            if not self.state[parameter]:
                self.state[parameter].update({name: torch.zeros_like(master) for name in _MOMENTS})
        weights = _in_pieces(masters)
        first, second = (_in_pieces(self.state[p][name] for p in parameters) for name in _MOMENTS)
        done = group["step"] - 1
        steps = torch.full((len(weights),), done, dtype=torch.float32, device=weights[0].device)
        (adamw if self.adam_w_mode else adam)(
            weights,
            _in_pieces(p.grad.float().contiguous() for p in parameters),
            first,
            second,
            [],
            list(steps.unbind()),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        for parameter, master in zip(parameters, masters, strict=True):
            if parameter.data_ptr() != master.data_ptr():
                parameter.copy_(master)


def _in_pieces(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    split = (t.view(-1).split(_PIECE) if t.numel() > _PIECE else (t,) for t in tensors)
    return [piece for pieces in split for piece in pieces]


class FusedSGD(torch.optim.SGD):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        _refuse("FusedSGD", wd_after_momentum=wd_after_momentum)
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


def _refuse(optimizer: str, **changed: bool) -> None:
    if options := [name for name, is_changed in changed.items() if is_changed]:
        raise ValueError(
            f"the {optimizer} of megatron_kernels supports only the default of "
            f"{', '.join(options)}; leave it out, or install apex"
        )
