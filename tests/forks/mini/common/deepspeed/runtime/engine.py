import torch


class DeepSpeedEngine(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        module.register_forward_hook(lambda *_: None)

    def forward(self, *inputs, **kwargs):
        """As DeepSpeed does, it clears the gradients and scales in a hook on each output."""
        outputs, first = self.module(*inputs, **kwargs), [True]

        def prologue(gradient):
            if first and first.pop():
                self.zero_grad()
            return gradient / 2

        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            if getattr(output, "grad_fn", None):
                output.register_hook(prologue)
        return outputs

    def load_universal_checkpoint(self):
        return False

    def _load_checkpoint(self):
        return self.zero_optimization() or self.bfloat16_enabled()
