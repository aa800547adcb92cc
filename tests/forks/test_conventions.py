"""The record of which function a checkpoint's weights compute."""

import json
from argparse import Namespace

import pytest
import torch

from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.megatron.patching import Options, Session, conventions
from megatron_kernels.megatron.patching.conventions import ATTRIBUTE, Record, Saved

NEW, UNRECORDED = None, Namespace()


def recorded(**values):
    return Namespace(**{ATTRIBUTE: json.dumps({"version": 1, **values})})


def start(saved, asked=None):
    """Returns the session and the arguments of a job that loads a checkpoint with these."""
    session, args = Session(Options()), Namespace()
    record = Record(session, args, lambda: saved and Saved("folder", saved))
    record.settle("rotary", new="angles", unrecorded="cosines", asked=asked, option="--option")
    return session, args


@pytest.mark.parametrize(
    ("saved", "asked", "value", "origin"),
    [
        (NEW, None, "angles", "a new model"),
        (NEW, "cosines", "cosines", "--option"),
        (UNRECORDED, None, "cosines", "no record"),
        (UNRECORDED, "angles", "angles", "--option"),
        (recorded(qkv="heads"), None, "cosines", "no record"),
        (recorded(rotary="angles"), None, "angles", "records"),
        (recorded(rotary="cosines"), "cosines", "cosines", "records"),
    ],
)
def test_a_job_gets_a_function_and_the_next_one_keeps_it(tmp_path, saved, asked, value, origin):
    session, args = start(saved, asked)
    assert session.conventions["rotary"] == value
    ((label, text),) = session.notes
    assert label == "model" and origin in text

    torch.save(args, tmp_path / "args.pt")
    assert b"megatron_kernels." not in (tmp_path / "args.pt").read_bytes()  # no class of ours
    again, _ = start(torch.load(tmp_path / "args.pt", weights_only=False))
    assert again.conventions == session.conventions


def test_what_a_job_does_not_settle_is_passed_on():
    _, args = start(recorded(qkv="thirds"))
    assert conventions.read(Saved("", args))["qkv"] == "thirds"


def test_an_option_that_contradicts_the_record_is_an_error():
    with pytest.raises(SettingError, match=r"`--option` asks for RoPE, but folder .* cosines"):
        start(recorded(rotary="cosines"), asked="angles")


@pytest.mark.parametrize(
    "text",
    [
        *(None, 1, "", "{", "[]", '"version"', "{}", '{"version": "1"}', '{"version": 0}'),
        *(f'{{"version": 1, {entry}}}' for entry in ('"x": 1', '"qkv": "x"', '"qkv": []')),
    ],
)
def test_a_damaged_record_is_an_error(text):
    with pytest.raises(MegatronKernelsError, match=r"record in folder .* is damaged"):
        start(Namespace(**{ATTRIBUTE: text}))


def test_a_later_releases_record_is_an_error():
    with pytest.raises(MegatronKernelsError, match=r"later release.*Upgrade"):
        start(recorded(version=conventions.VERSION + 1, rotary="quaternions"))
