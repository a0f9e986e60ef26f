import copy

import pytest
import torch
from torch import nn

from sparsecl_kernels.methods import ScoreTrainer, edge_popup_, piggyback_

from .toys import RATES, WIDTH, batches


def ordinary():
    features = nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (4, 4, 4)), *features, nn.Linear(128, 3))


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_edge_popup_learns_with_scores_alone_at_a_fixed_density():
    model = edge_popup_(ordinary(), 0.25)
    assert trainable(model) == ["1.scores", "5.scores"]
    assert ScoreTrainer(model).fit(batches(0, 60), RATES)[-1] < 0.1
    assert model[5].mask.count() == 96


def test_piggyback_starts_as_the_backbone_and_never_moves_it():
    backbone, x = ordinary(), torch.randn(5, WIDTH)
    model = piggyback_(copy.deepcopy(backbone), filter_fn=lambda _, name: name != "5")
    assert trainable(model) == ["1.scores", "5.weight", "5.bias"]
    assert torch.equal(model(x), backbone(x))
    assert ScoreTrainer(model).fit(batches(0, 60), RATES)[-1] < 0.1
    assert model[1].mask.count() < backbone[1].weight.numel()
    assert torch.equal(model[1].weight_orig, backbone[1].weight)


def test_an_encoder_applies_its_masks_in_evaluation_too():
    model = piggyback_(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    ).eval()
    nn.init.normal_(model.layers[0].linear1.scores)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        fast = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(fast[~padding], model(x, src_key_padding_mask=padding)[~padding])


def test_a_model_with_nothing_to_swap_is_refused_untouched():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="that can be swapped"):
        piggyback_(layer)
    assert layer.weight.requires_grad
