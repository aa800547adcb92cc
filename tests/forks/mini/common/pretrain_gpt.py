import observer

observer.start()

import torch  # noqa: E402
from megatron import get_args  # noqa: E402
from megatron.model.gpt_model import GPTModel, GPTModelPipe  # noqa: E402
from megatron.training import pretrain  # noqa: E402


def model_provider():
    args = get_args()
    pipeline = args.deepspeed and not getattr(args, "no_pipeline_parallel", False)
    args.pretrain_causal_attention = not args.prefix_lm
    return GPTModelPipe() if pipeline else GPTModel()


def forward_step(batches, model):
    tokens, labels, mask = next(batches)
    # By position, so that each rank's part of the gradient differs.
    counted = torch.linspace(0.5, 1.5, labels.shape[1]).repeat(len(labels), 1)
    if hasattr(model, "_exec_forward_pass"):
        get_args().attn_mask = mask if get_args().prefix_lm else mask[-1:]  # with no documents
        return model._exec_forward_pass((tokens, None, mask), (labels, counted))
    return (model(tokens, mask, labels) * counted).mean()


if __name__ == "__main__":
    observer.finish(pretrain(model_provider, forward_step))
