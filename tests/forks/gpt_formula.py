"""A GPT's losses in fp64, from its weights and from what Megatron-LM's options say they mean."""

import math
import re

import torch
import torch.nn.functional as F

HEADS = 4


def losses(weights, tokens, labels, end_of_document, arguments):
    """The model has RMSNorm, rotary positions, a gated MLP, tied words and no bias."""
    given = dict(word[2:].partition("=")[::2] for word in arguments.split())
    w = {re.sub(r"experts.local_experts.0.", "", k): x.detach().double() for k, x in weights}
    words = w["embedding.word_embeddings.weight"]
    x = words[tokens]
    for number in range(2):
        prefix = f"decoder.layers.{number}."
        layer = {
            name.removeprefix(prefix).removesuffix(".weight"): each for name, each in w.items()
        }
        hidden = _hidden(tokens, end_of_document, given, number)
        x = x + _attention(_norm(x, layer["input_layernorm"]), layer, hidden, given)
        x = x + _mlp(_norm(x, layer["pre_mlp_layernorm"]), layer, given)
    logits = _norm(x, w["decoder.final_layernorm.weight"]) @ words.T
    logits *= float(given.get("mup-base-hidden-size", x.shape[-1])) / x.shape[-1]
    return F.cross_entropy(logits.mT, labels, reduction="none")


def _norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def _hidden(tokens, end, given, layer):
    back = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
    hidden = (back < 0).expand(len(tokens), -1, -1)
    reach = int(given.get("window-size", "-1,").split(",")[0])
    if reach >= 0 and (layer + 1) % int(given.get("window-attn-skip-freq", 99)):
        hidden = hidden | (back > reach)
    if "reset-attention-mask" in given:
        document = (tokens == end).cumsum(1) - (tokens == end).long()
        hidden = hidden | (document[:, :, None] != document[:, None])
    return hidden[:, None]


def _rotate(x, given):
    half = x.shape[-1] // 2
    rates = 10000 ** -(torch.arange(half).double() / half)
    if "use-rope-scaling" in given:  # Llama 3 slows the waves that are long beside 8192 tokens
        kept = ((8192 * rates / (2 * math.pi) - 1) / 3).clamp(0, 1)
        rates *= kept + (1 - kept) / float(given.get("rope-scaling-factor", 8))
    positions = torch.arange(x.shape[-2]) / float(
        given.get("rotary-seq-len-interpolation-factor", 1)
    )
    turns = torch.exp(1j * positions.double()[:, None] * rates)
    a, b = (x[..., ::2], x[..., 1::2]) if "rotary-interleaved" in given else x.chunk(2, -1)
    return torch.view_as_real(torch.complex(a, b) * turns).flatten(-2)


def _attention(x, layer, hidden, given):
    qkv = (x @ layer["self_attention.linear_qkv"].T).unflatten(-1, (HEADS, 3, -1))
    q, k, v = qkv.permute(3, 0, 2, 1, 4)
    scores = _rotate(q, given) @ _rotate(k, given).mT
    scores /= q.shape[-1] ** (1 if "use-mup" in given else 0.5)
    if cap := float(given.get("attn-logit-softcapping", 0)):
        scores = cap * (scores / cap).tanh()
    sinks = {
        "off-by-one": torch.zeros(HEADS),
        "learnable": layer.get("self_attention.core_attention.softmax_offset"),
    }
    sink = sinks.get(given.get("softmax-type"), torch.full([HEADS], -math.inf))
    powers = scores.exp().masked_fill(hidden, 0)
    context = powers / (powers.sum(-1, keepdim=True) + sink.exp()[:, None, None]) @ v
    return context.transpose(1, 2).flatten(2) @ layer["self_attention.linear_proj"].T


def _mlp(x, layer, given):
    gate, value = (x @ layer["mlp.linear_fc1"].T).chunk(2, -1)
    limit = float(given.get("activation-func-clamp-value", math.inf))
    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    value = value + float(given.get("glu-linear-offset", 0))
    slope = 1.702 if "quick-geglu" in given else 1
    return (gate * (slope * gate).sigmoid() * value) @ layer["mlp.linear_fc2"].T
