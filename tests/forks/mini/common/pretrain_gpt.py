import observer

observer.start()

from megatron import get_args  # noqa: E402
from megatron.model.gpt_model import GPTModel, GPTModelPipe  # noqa: E402
from megatron.training import pretrain  # noqa: E402


def model_provider():
    args = get_args()
    pipeline = args.deepspeed and not getattr(args, "no_pipeline_parallel", False)
    return GPTModelPipe() if pipeline else GPTModel()


def forward_step(batches, model):
    tokens, labels, mask = next(batches)
    return model(tokens, mask, labels)


if __name__ == "__main__":
    observer.finish(pretrain(model_provider, forward_step))
