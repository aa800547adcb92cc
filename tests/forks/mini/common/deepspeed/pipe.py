import torch
from torch.utils.checkpoint import checkpoint


class PipelineModule(torch.nn.Module):
    def __init__(self, steps, loss_fn, recomputes):
        super().__init__()
        self.forward_funcs, self.loss_fn, self.recomputes = steps, loss_fn, recomputes
        self.micro_offset = 0
        for index, step in enumerate(steps):
            if isinstance(step, torch.nn.Module):
                self.add_module(str(index), step)

    def forward(self, forward_input):
        self.micro_offset += 1
        x = forward_input
        for step in self.forward_funcs:
            again = self.recomputes and self.training and "LayerPipe" in type(step).__name__
            parts = x if isinstance(x, tuple) else (x,)
            x = checkpoint(_unpacked(step), *parts, use_reentrant=True) if again else step(x)
        return x


def _unpacked(step):
    return lambda *parts: step(parts if len(parts) > 1 else parts[0])
