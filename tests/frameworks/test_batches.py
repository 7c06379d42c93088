"""A batch gives the same result however it is written."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import Written, noise, stack

import meanfield as mf

PIXELS = (40 * noise(6, 20).abs()).round()


@pytest.mark.parametrize(
    "batch",
    [
        PIXELS.long().tolist(),
        PIXELS.numpy().astype(np.uint8),
        PIXELS.int(),
        PIXELS.bfloat16(),
        PIXELS.clone().requires_grad_(),
        PIXELS.numpy()[::-1].copy()[::-1],
        list(PIXELS),
        [PIXELS],
        list(PIXELS.double().numpy()),
        [list(row) for row in PIXELS.numpy()],
    ],
)
def test_lists_and_other_dtypes(batch):
    model = stack(nn.Tanh, 2)
    np.testing.assert_array_equal(mf.probe(model, batch).q, mf.probe(model, PIXELS).q)


def test_token_ids_of_any_width():
    model, ids = nn.Sequential(nn.Embedding(9, 20), stack(nn.Tanh, 2)), torch.arange(8).reshape(2, 4)
    for batch in (ids.numpy().astype(np.uint16), ids.tolist()):
        np.testing.assert_array_equal(mf.probe(model, batch).token_c, mf.probe(model, ids).token_c)


@pytest.mark.parametrize(("key", "batch"), [("image", {"image": PIXELS.numpy()}), (1, (None, PIXELS))])
def test_a_model_that_takes_the_whole_dict_or_tuple(key, batch):
    model = Written(lambda self, parts: self.body(parts[key]), body=stack(nn.Tanh, 2))
    np.testing.assert_array_equal(mf.probe(model, batch).q, mf.probe(model.body, PIXELS).q)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (PIXELS[0], "no axis for examples"),
        (PIXELS - math.inf, "finite inputs"),
        ([PIXELS, PIXELS], "without labels"),
        ([[1.0], [1.0, 2.0]], "unequal length"),
        (torch.utils.data.DataLoader(PIXELS), r"next\(iter\(loader\)\)"),
    ],
)
def test_what_is_not_a_batch(batch, message):
    with pytest.raises(mf.InputError, match=message):
        mf.probe(stack(nn.Tanh, 2), batch)
