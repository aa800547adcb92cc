from deepspeed.runtime.engine import DeepSpeedEngine


class PipelineEngine(DeepSpeedEngine):
    def __init__(self, module):
        super().__init__(module)
        self._compute_loss, self.eval_return_logits = True, False

    def is_last_stage(self):
        return True

    def _exec_forward_pass(self, inputs, labels):
        outputs = super().forward(inputs)
        return self.module.loss_fn(outputs, labels)
