"""Whatever a user attaches to a model, it trains what it would without our kernels."""

import textwrap

import pytest
import torch
from forks.miniature import Miniature
from forks.test_argonne import AURORA
from forks.test_deepspeedai import LLAMA as REAL_LLAMA
from forks.test_miniature import BS, DS, LINEAR, LLAMA, POSITIONS, SDPA
from op_checks import swept

UNTIED = "--untie-embeddings-and-output-weights"
UNFUSED = "--no-masked-softmax-fusion"  # with it, the fork obeys an edit to its softmax


def assert_same_steps(ours, theirs):
    """Compares two records of meddling.py."""
    ours, theirs = (torch.load(path, weights_only=False) for path in (ours, theirs))
    tried = [chosen[0] for chosen, *_ in ours if chosen]
    assert len(set(tried)) < len(tried), "it needs more steps to try every attachment"
    wrong = []
    for (chosen, results, launches), (same, truths, none) in zip(ours, theirs, strict=True):
        assert chosen == same and launches > 0 == none
        # Nothing that was attached earlier may keep a fusion off.
        assert chosen or launches == ours[0][2]
        assert results.keys() == truths.keys(), chosen
        for name, truth in truths.items():
            if not torch.dist(results[name], truth) <= 1e-4 * truth.norm() + 1e-7:
                wrong.append(f"{chosen}: {name}")
                break
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("dialect", "arguments", "options"),
    [
        (DS, "--attention-dropout=0.2 --hidden-dropout=0.2", ""),
        (DS, f"{LLAMA} --deepspeed {UNTIED}", f"{SDPA} {LINEAR}"),
        swept(DS, "--deepspeed --swiglu --use-rotary-position-embeddings", SDPA),
        (BS, f"--deepspeed {POSITIONS}=alibi --attention-dropout=0.2", ""),
        (BS, f"{POSITIONS}=rotary --glu-activation=geglu", f"{SDPA} {LINEAR}"),
    ],
)
def test_hooks_wrappers_and_adapters_act(dialect, arguments, options, tmp_path):
    mini = Miniature(dialect, tmp_path)
    steps = 260 if dialect == DS else 180  # its layer has more modules
    arguments += f" --lr=0 --train-iters={steps} --num-layers=1 --seq-length=8"

    def train(name, arguments, options):
        script = {"script": "meddling.py", "MEDDLED_SCRIPT": tmp_path / "pretrain_gpt.py"}
        job = {"MEDDLING_SEED": 0, "MEDDLING_RECORD": tmp_path / name, "MINI_SAME_MASKS": 1}
        mini.train(arguments, options, **script, **job)
        return tmp_path / name

    theirs = train("theirs", f"{arguments} {UNFUSED}", "--disable=kernels")
    assert_same_steps(train("ours", arguments, options), theirs)


@pytest.mark.fork
@pytest.mark.parametrize(
    ("owner", "arguments", "options", "job"),
    [
        ("deepspeedai", "--no-pipeline-parallel", "", {"pretend": "cuda"}),
        ("deepspeedai", f"{REAL_LLAMA} {UNTIED}", f"{SDPA} {LINEAR}", {}),
        ("argonne-lcf", AURORA, f"{SDPA} {LINEAR}", {"pretend": "xpu"}),
        ("bigscience-workshop", f"{POSITIONS}=rotary", "", {"deepspeed": False}),
        ("TurkuNLP", f"{POSITIONS}=alibi", f"{SDPA} {LINEAR}", {}),
    ],
)
def test_they_act_in_the_real_forks(fork, owner, arguments, options, job, tmp_path):
    checkout = fork(owner)
    script = "pretrain_gpt_alcf.py" if checkout.is_argonne else "pretrain_gpt.py"
    arguments += " --lr=0 --num-layers=1 --seq-length=16"
    job = {**job, "script": "meddling.py", "MEDDLED_SCRIPT": script, "MEDDLING_SEED": 0}
    job.update(steps=280, dtype="fp32")
    checkout.train(arguments, options=options, MEDDLING_RECORD=tmp_path / "ours", **job)
    unfused = {"options": "--disable=kernels", "MEDDLING_RECORD": tmp_path / "theirs"}
    checkout.train(f"{arguments} {UNFUSED}", **unfused, **job)
    assert_same_steps(tmp_path / "ours", tmp_path / "theirs")


def run_with(mini, code, arguments="", options=""):
    """Runs the miniature with `code`, which gets `model` and `training`, before each step."""
    (mini.folder / "script.py").write_text(
        "import runpy, torch, observer\n"
        "observer.start()\n"
        "from megatron import training\n"
        "train_step = training.train_step\n"
        "def step(function, data, chunks, *rest):\n"
        "    model = chunks[0]\n"
        f"{textwrap.indent(textwrap.dedent(code), '    ')}\n"
        "    return train_step(function, data, chunks, *rest)\n"
        "training.train_step = step\n"
        f"runpy.run_path({str(mini.folder / 'pretrain_gpt.py')!r}, run_name='__main__')\n"
    )
    return mini.train(arguments, options, script="script.py")


def test_the_summary_names_each_module_that_was_left_alone_once(tmp_path):
    code = """
        for layer in model.encoder.layers:
            layer.mlp.dense_4h_to_h.register_forward_hook(lambda *_: None)
        model.encoder.layers[1].post_attention_layernorm.register_forward_hook(lambda *_: None)
    """
    trained = run_with(Miniature(DS, tmp_path), code, "--train-iters=3")
    assert trained.summary("left") == [
        "encoder.layers.{0,1}.mlp.dense_4h_to_h runs without dropout-add-norm: it has a hook",
        "encoder.layers.1.post_attention_layernorm runs without dropout-add-norm: it has a hook",
    ]
    assert trained.launches("dropout_add_norm_backward") == 3  # in the first layer only


def test_only_deepspeeds_call_for_the_loss_gets_anything_but_fp32_logits(tmp_path):
    code = """
        tokens, labels, training.get_args().attn_mask = next(data)
        logits = model.module((tokens,))
        print("logits", type(logits).__name__, logits.dtype, list(logits.shape))
        model.eval_return_logits = True
        logits = type(model).forward(model, (tokens,))
        print("logits", type(logits).__name__, logits.dtype, list(logits.shape))
        model.eval_return_logits = False
    """
    trained = run_with(Miniature(DS, tmp_path), code, "--deepspeed --bf16", LINEAR)
    assert trained.output.count("logits Tensor torch.float32 [24, 2, 128]\n") == 2
    assert trained.summary("left") == [""]


def test_a_frozen_weight_costs_no_product(tmp_path):
    code = """
        from torch.utils.flop_counter import FlopCounterMode
        for frozen in (False, True):
            layer = model.encoder.layers[0].mlp.dense_h_to_4h.requires_grad_(not frozen)
            output = layer(torch.ones(4, 2, layer.weight.shape[1], requires_grad=True))[0]
            with FlopCounterMode(display=False) as counter:
                output.sum().backward()
            print("products:", counter.get_total_flops() // (16 * layer.weight.numel()))
        layer.requires_grad_(True)
    """
    assert "products: 2\nproducts: 1\n" in run_with(Miniature(DS, tmp_path), code).output


def test_evaluation_keeps_no_layers_output_alive(tmp_path):
    code = """
        import weakref
        outputs = []
        for layer in model.encoder.layers:
            layer.register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2])))
        count = lambda *_: print("alive:", sum(each() is not None for each in outputs))
        with torch.no_grad(), model.encoder.final_layernorm.register_forward_pre_hook(count):
            function(data, model)
    """
    assert "alive: 1\n" in run_with(Miniature(BS, tmp_path), code, "--num-layers=8").output


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it never overwrites the logits")
@pytest.mark.parametrize(
    ("dialect", "arguments"), [(DS, ""), (DS, f"--deepspeed {UNTIED}"), (BS, "--deepspeed")]
)
def test_only_logits_that_nobody_else_gets_are_overwritten(dialect, arguments, tmp_path):
    code = """
        from unittest import mock
        from megatron.model import gpt_model
        from megatron_kernels.ops import cross_entropy as op
        product = gpt_model.parallel_lm_logits
        cases = {"plain": mock.patch.object(gpt_model, "parallel_lm_logits", product)}
        cases["held"] = mock.patch.object(gpt_model, "parallel_lm_logits", wraps=product)
        if vars(training.get_args()).get("untie_embeddings_and_output_weights"):
            cases["held"] = model.module.forward_funcs[-2].register_forward_hook(lambda *_: None)
        for name in ("held", "plain"):
            overwrite = mock.Mock(wraps=op.cross_entropy_gradient_in_place)
            with cases[name], mock.patch.object(op, "cross_entropy_gradient_in_place", overwrite):
                train_step(function, data, chunks, *rest)
            print(name, "logits are overwritten:", overwrite.called)
    """
    output = run_with(Miniature(dialect, tmp_path), code, arguments).output
    assert "held logits are overwritten: False" in output
    assert "plain logits are overwritten: True" in output
