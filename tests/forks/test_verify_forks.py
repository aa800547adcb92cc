"""`verify`, on a recipe of each real fork."""

import json
import re

import pytest
from forks.test_argonne import AURORA
from forks.test_deepspeedai import DROPOUT, LLAMA, TP2
from forks.test_life import ARGONNE, BIGSCIENCE, BLOOM, DEEPSPEEDAI, FLAT, TURKU
from forks.training import COMPILED, SENTENCES

pytestmark = pytest.mark.fork

PP2 = "--pipeline-model-parallel-size=2"


def verify(fork, arguments, options="", **job):
    result = fork.train(arguments, command="verify", options=f"--json {options}", **job)
    assert set(re.findall(r"parameters left: (\d+)", result.errors)) == {"0"}
    # The deepspeed launcher logs to stdout, each line starting with the date.
    return json.loads(re.sub(r"(?m)^\[\d{4}-.*", "", result.output))


def assert_passed(report):
    assert (report["failures"], report["backend"], len(report["steps"])) == ([], COMPILED, 4)
    assert report["gradient_norm"]["unfused"] > 0
    assert report["unfused"]["launches"] == 0 < report["fused"]["launches"]


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        pytest.param(TURKU, f"{BLOOM} {TP2} {PP2}", {"ranks": 4}, id="bloom-tp2-pp2"),
        pytest.param(
            BIGSCIENCE, PP2, {"ranks": 2, "deepspeed": False}, id="bigscience-pp2-without-deepspeed"
        ),
        pytest.param(
            DEEPSPEEDAI,
            f"{LLAMA} {TP2}",
            {"ranks": 2, "launcher": "deepspeed", "pretend": "cuda", "dtype": "fp16"},
            id="llama-fp16",
        ),
        pytest.param(
            DEEPSPEEDAI, FLAT, {"zero": 3, "options": "--attention=sdpa"}, id="zero3-sdpa"
        ),
        pytest.param(DEEPSPEEDAI, "--num-layers=24", {}, id="24-layers"),
        pytest.param(DEEPSPEEDAI, f"{FLAT} {SENTENCES}", {"script": "pretrain_bert.py"}, id="bert"),
    ],
)
def test_a_sound_recipe_passes(fork, owner, arguments, job):
    assert_passed(verify(fork(owner), f"{arguments} {DROPOUT}", **job))


def test_it_starts_from_auroras_checkpoint_under_mpi_and_leaves_its_folder_alone(fork, tmp_path):
    argonne, job = fork(ARGONNE), {"ranks": 2, "zero": 1, "pretend": "xpu"}
    arguments = f"{AURORA} --save={tmp_path} --load={tmp_path} --save-interval=2"
    arguments += f" --data-cache-path={tmp_path}/index --tensorboard-dir={tmp_path}/tensorboard"
    trained = argonne.train(f"{arguments} --exit-interval=2", **job)

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    before = files()
    report = verify(argonne, f"{arguments} --split=90,10,0", **job)  # which needs a new index
    assert_passed(report)
    assert report["steps"][0]["unfused"] < trained.losses[0] - 0.3
    assert files() == before


def test_an_error_in_the_gradient_of_q_and_k_is_found_in_bf16(fork):
    planted = {"OBSERVED_PLANT": "scaled_masked_softmax backward", "status": 1}
    report = verify(fork(DEEPSPEEDAI), "--init-method-std=0.02", **planted)
    assert report["failures"] == ["gradients differ beyond their bounds"]
    assert "query_key_value" in report["parameters"][0]["name"]
