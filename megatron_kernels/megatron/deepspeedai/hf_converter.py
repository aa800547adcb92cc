"""Repairs of deepspeedai's tools/hf2megads_weight_converter.py, in both directions.

It is a script, so its functions can be reached only once it calls into the fork.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.deepspeedai import choices, llama_config
from megatron_kernels.megatron.legacy import layer, record
from megatron_kernels.megatron.patching import Function, Patch, Plan, Session, guards
from megatron_kernels.megatron.patching.fingerprints import fingerprint
from megatron_kernels.megatron.patching.session import is_first_rank

_NAME, _MODULE = "hf-converter", "tools.hf2megads_weight_converter"
_QKV_CODE = ("refactor._qkv_refactor", "refactor._qkv_refactor_to_hf")
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def _initialize(session: Session, theirs: Function, *args: Any, **kwargs: Any) -> Any:
    result, script = theirs(*args, **kwargs), sys.modules["__main__"]
    given = script.get_args()
    config = importlib.import_module("transformers").AutoConfig.from_pretrained(given.hf_ckpt_dir)
    if why := llama_config.obstacle(config, given) or _checkpoint_obstacle(config, given):
        raise MegatronKernelsError(f"{given.hf_ckpt_dir}: {why}")
    if why := _vocabulary_obstacle(config, given, max(script.get_tokenizer().vocab.values())):
        raise MegatronKernelsError(f"{given.hf_ckpt_dir}: {why}")
    if given.padded_vocab_size > config.vocab_size:
        extra = given.padded_vocab_size - config.vocab_size
        session.warn(f"the fork's model has {extra} more tokens than Hugging Face's, as padding")
    # Only weights are moved, and with bf16 or ZeRO, DeepSpeed would look for an optimizer.
    given.deepspeed_config = {"train_micro_batch_size_per_gpu": given.micro_batch_size}
    given.finetune = True
    _repair(script, given, config)
    if not given.to_hf_ckpt and given.load:  # which the script does not read
        record.settle(choices.of_job, session, given)
    own = "thirds" if layer.slices_in_thirds(sys.modules[layer.TRANSFORMER]) else "heads"
    is_grouped = given.num_key_value_heads != given.num_attention_heads
    if not is_grouped and session.conventions.get("qkv", own) == "thirds":
        _reorder_qkv(script, given.kv_channels, _NAME in session.options.trusted)
    return result


def _checkpoint_obstacle(config: Any, given: Any) -> str | None:
    if not given.to_hf_ckpt:
        return None
    latest = Path(given.load or "", "latest")
    tag = given.load_tag or (latest.read_text().strip() if latest.is_file() else "")
    states = latest.parent / tag / "mp_rank_00_model_states.pt"
    if not states.is_file():
        return f"--load {given.load} holds no checkpoint, so random weights would be converted"
    trained_with = torch.load(states, map_location="cpu")["args"]
    if flags := llama_config.missing_flags(config, trained_with):
        return (
            f"the checkpoint was trained without {' '.join(flags)}, so this config.json describes "
            "another model. Name a folder whose config.json has the values of that training"
        )
    return None


def _vocabulary_obstacle(config: Any, given: Any, last_token: int) -> str | None:
    if given.to_hf_ckpt:  # the vocabulary is that of the training, and can no longer be chosen
        return None
    if last_token >= config.vocab_size:
        return (
            f"the tokenizer has tokens beyond the model's {config.vocab_size}, such as the [PAD] "
            "that the fork adds. They would have no row in the converted weights. "
            "Name a token of the model as pad_token in tokenizer_config.json"
        )
    if given.padded_vocab_size >= config.vocab_size + given.tensor_model_parallel_size:
        return (
            f"the vocabulary would be padded from {config.vocab_size} to {given.padded_vocab_size} "
            f"tokens, which changes the loss. Give {llama_config.vocabulary_flag(config, given)}, "
            "here and in training"
        )
    return None


def _repair(script: Any, given: Any, config: Any) -> None:
    is_tied = not given.untie_embeddings_and_output_weights

    def load(theirs: Function, args: Any, no_init: bool) -> Any:
        """Loads the Hugging Face weights or, with `no_init`, makes a new model to fill.

        The fork's own loader rounds to bf16, and imports a name that transformers has moved.
        """
        models = sys.modules["transformers"].AutoModelForCausalLM
        if no_init:
            config.tie_word_embeddings = is_tied  # or one matrix would overwrite the other
            return models.from_config(config, torch_dtype=args.params_dtype)
        if args.load_mode in ("torchbin", "safetensor"):
            weights = theirs(args, no_init)
        else:
            weights = models.from_pretrained(args.hf_ckpt_dir, torch_dtype="auto").state_dict()
        return {_OUTPUT: weights[_EMBEDDING], **weights} if config.tie_word_embeddings else weights

    def construct(theirs: Function, self: Any, model: Any, *args: Any) -> None:
        theirs(self, model, *args)
        self.token_vocab = config.vocab_size  # the tokenizer's count leaves its added tokens out
        self.more_padded = self.padded_vocab_size - self.token_vocab
        embedding = str(self.mega_emb_wnum)
        named = [
            (n.replace("tied_modules.embed", embedding), p.data)
            for n, p in model.named_parameters()
        ]
        self.ds_model = SimpleNamespace(named_parameters=lambda: named)

    def export(theirs: Function, self: Any) -> None:
        theirs(self)
        if is_tied and _EMBEDDING in self.hf_dict:
            self.hf_dict[_OUTPUT] = self.hf_dict[_EMBEDDING]

    # The script saves from the last stage, and transformers 5 writes nothing but on rank 0.
    saver = {"is_pipeline_last_stage": is_first_rank}
    script.mpu = SimpleNamespace(**vars(script.mpu) | saver)
    patching.wrap(script, "load_hf_weights", load)
    patching.wrap(script.refactor, "__init__", construct)
    patching.wrap(script.refactor, "transform_from_megads_to_hf", export)


def _reorder_qkv(script: Any, features: int, is_trusted: bool) -> None:
    """Translates between the converter's order of Q, K and V and the model's.

    The converter has each head's Q, K and V together. The model has all of Q, then K, then V.
    """
    path = Path(script.__file__)
    for name in _QKV_CODE:
        found = fingerprint([path.parent], f"tools.{path.stem}", name)
        if found not in guards.known[f"{_MODULE}:{name}"] and not is_trusted:
            raise MegatronKernelsError(
                f"{name} in {path} has been edited, so its order of Q, K and V is not known. If it "
                f"still goes head by head, give `run` the option `--trust {_NAME}`; if it gives "
                f"the model's thirds, `--disable {_NAME}`"
            )

    def in_thirds(theirs: Function, *args: Any) -> Tensor:
        return theirs(*args).unflatten(0, (-1, 3, features)).transpose(0, 1).flatten(0, 2)

    def by_head(theirs: Function, self: Any, name: str, qkv: Tensor, index: int) -> None:
        thirds = qkv.detach().unflatten(0, (3, -1, features))
        theirs(self, name, thirds.transpose(0, 1).flatten(0, 2), index)

    patching.wrap(script.refactor, "_qkv_refactor", in_thirds)
    patching.wrap(script.refactor, "_qkv_refactor_to_hf", by_head)


def _plan(plan: Plan, initialize: ModuleType) -> None:
    if patching.script_contains("def load_hf_weights(args, no_init)"):
        plan.forward(initialize, "initialize_megatron", _initialize)


PATCHES = (Patch(_NAME, "megatron.initialize", _plan),)
