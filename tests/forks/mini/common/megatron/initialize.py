import torch

from . import fused_kernels
from .arguments import parse_args
from .dialect import complete
from .global_vars import get_args, set_global_variables
from .model.transformer import bias_dropout_add_fused_train


def initialize_megatron(extra_args_provider=None, allow_no_cuda=False):
    set_global_variables(complete(parse_args(extra_args_provider)))
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(get_args().seed)
    _compile_dependencies()
    # As the forks' warm-up does, this draws random numbers before the weights are drawn.
    bias_dropout_add_fused_train(*torch.rand(3, 4, 8), 0.1)


def _compile_dependencies():
    print("WARNING: constraints for invoking optimized fused softmax kernel are not met")
    fused_kernels.load(get_args())
