"""What a dense mask is taken to mean, and the mask of documents that is not built."""

import pytest
import torch
from torch.utils.checkpoint import detach_variable

from megatron_kernels.attention import masks
from megatron_kernels.attention.documents import DocumentMask, Documents
from megatron_kernels.attention.masks import Sight

ENDS = torch.tensor([[0, 1, 0, 0, 1, 0], [1, 1, 0, 0, 0, 1]]).bool()


def dense(ends=ENDS):
    """As Megatron builds it: a document includes the token that ends it."""
    mask = torch.ones(len(ends), 1, 6, 6, dtype=torch.bool).triu(1)
    for row, last in ends.nonzero().tolist():
        mask[row, 0, last + 1 :, : last + 1] = True
    return mask


def test_a_mask_is_dropped_only_while_it_is_exactly_causal():
    mask = torch.ones(1, 1, 4, 6, dtype=torch.bool).triu(3)
    assert masks.of_causal_layer(mask, 4, 6) == Sight()
    mask[0, 0, 3, 0] = True
    assert masks.of_causal_layer(mask, 4, 6)[:2] == (True, mask)
    mask[0, 0, 0, 5] = False
    assert masks.of_causal_layer(mask, 4, 6)[:2] == (False, mask)
    assert masks.of_causal_layer(None, 4, 6) == Sight()


def test_documents_are_found_only_in_a_mask_that_has_nothing_else():
    found = masks.of_causal_layer(dense(), 6, 6).documents
    assert (found.bounds.tolist(), found.longest) == ([0, 2, 5, 6, 7, 8, 12], 4)
    for place in dense().tril(-1).logical_not().tril(-2).nonzero().tolist():
        (mask := dense())[tuple(place)] = True
        assert masks.of_causal_layer(mask, 6, 6).documents is None


def test_each_micro_batchs_mask_is_looked_at_once(monkeypatch):
    looks, study = [], masks._study
    monkeypatch.setattr(masks, "_study", lambda mask: looks.append(0) or study(mask))
    in_flight = dense(), dense(ENDS.flip(0))
    for mask in in_flight * 2:
        masks.of_causal_layer(mask.detach(), 6, 6)
    assert len(looks) == 2


def test_a_window_hides_what_is_further_back():
    visible = ~Sight(mask=dense(), window=1).hidden(6, 6, "cpu")[0, 0]
    assert visible.sum(1).tolist() == [1, 2, 1, 2, 2, 1]


def test_the_mask_of_documents_is_built_only_for_whoever_reads_it():
    documents = Documents.ending_at(ENDS)
    (mask,) = detach_variable((DocumentMask(documents),))
    assert masks.of_causal_layer(mask, 6, 6).documents is documents and mask.contents.dense is None
    assert torch.equal(
        torch.zeros(2, 3, 6, 6).masked_fill(mask, 1).bool(), dense().repeat(1, 3, 1, 1)
    )
    # A recomputed layer must get the kernel that it had, whoever has read the mask since.
    assert masks.of_causal_layer(mask, 6, 6).documents is documents


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask: mask.__setitem__((0, 0, 4, 2), True),
        lambda mask: mask[0].detach()[0, 4].__setitem__(2, True),
        lambda mask: mask.detach().logical_or_(torch.arange(6) == 2),
    ],
)
def test_an_edit_to_the_mask_of_documents_acts(edit):
    mask, expected = DocumentMask(Documents.ending_at(ENDS)), dense()
    edit(mask), edit(expected)
    sight = masks.of_causal_layer(mask, 6, 6)
    assert sight.documents is None and torch.equal(sight.mask, expected)


def test_a_captured_causal_layer_stays_causal_when_it_is_replayed_with_an_empty_mask(monkeypatch):
    monkeypatch.setattr(masks, "is_capturing", lambda device: True)
    for given, expected in ((torch.zeros_like(dense()), dense(0 * ENDS)), (dense(), dense())):
        assert torch.equal(masks.of_causal_layer(given, 6, 6).hidden(6, 6, "cpu"), expected)


@pytest.mark.parametrize("documents", [None, Documents.ending_at(ENDS)])
def test_the_layers_share_one_dense_bias(documents):
    job = 6, torch.float32, torch.device("cpu")
    first, again, wider = (masks.bias(Sight(True, None, documents, w), *job) for w in (1, 1, 2))
    assert first is again and not torch.equal(first, wider)


def test_the_layers_share_the_bias_of_any_mask_until_it_is_edited():
    def bias(mask, window=None):
        return masks.dense_bias(Sight(False, mask, None, window), 6, 6, torch.float32)[0]

    first = bias(mask := dense())
    assert bias(mask.detach()) is first and torch.equal(first != 0, mask)
    mask[0, 0, 4, 2] = True
    assert torch.equal(bias(mask) != 0, mask)
    assert not torch.equal(bias(mask, window=0) != 0, mask)
