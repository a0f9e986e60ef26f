"""What `fuse` finds in a graph, and what it must leave alone. The unfused model gives the right answer."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import sparsecl_kernels as sk

from .support import Custom, calls, error, products, quantized, shaken

ROUNDING = 5e-3  # a float's last bit can move an activation to the next int8 level


def check(model, *inputs, bound=ROUNDING):
    got = sk.fuse(model)(*(each.clone() for each in inputs))
    with torch.no_grad():
        expected = model(*(each.clone() for each in inputs))
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for ours, theirs in pairs:
        assert error(ours, theirs) < bound
        assert ours.is_contiguous() or not theirs.is_contiguous()


def linears(*names, width=32):
    return {name: nn.Linear(width, width) for name in names}


def test_activations_are_known_by_their_values(graphs):
    formulas = [
        ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))),
        ("silu", lambda x: x * x.sigmoid()),
        ("relu6", lambda x: functional.hardtanh(x, 0.0, 6.0, inplace=True)),
        ("relu", lambda x: x.relu().square()),
        (None, lambda x: x.clamp(0, 1000)),
        (None, lambda x: x * torch.sigmoid(1.7 * x)),
    ]
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in formulas)

    def forward(self, x):
        return tuple(formulas[at][1](layer(x + at)) for at, layer in enumerate(self.layers))

    check(quantized(Custom(forward, layers=layers)), 3 * torch.randn(5, 32), bound=1e-5)
    assert [each.activation for each in products(graphs[0])] == [name for name, _ in formulas]


def test_a_pre_norm_gated_block_becomes_one_product(graphs):
    def forward(self, x):
        normed = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return x + self.down(self.up(normed) * functional.silu(self.gate(normed)))

    model = Custom(forward, gain=nn.Parameter(torch.rand(32) + 0.5), **linears("up", "gate", "down"))
    check(quantized(model), torch.randn(2, 9, 32))
    (block,) = products(graphs[0])
    assert (block.activation, block.gated, block.norms["norm_before"].centered) == ("silu", True, False)
    assert calls(graphs[0]) == ["_contiguous"]


@pytest.mark.parametrize("form", [pytest.param("dense", marks=pytest.mark.slow), "sparse", "int8"])
def test_batch_norms_fold_into_products_of_every_form(graphs, form):
    def forward(self, x):
        hidden = self.second(self.first(x))
        hidden += x
        hidden = hidden.relu_()
        return self.head(functional.max_pool2d(hidden, 3, 2, 1).view(len(x), -1)), hidden

    first = nn.Sequential(
        nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    )
    second = nn.Sequential(nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8, affine=False))
    model = shaken(
        Custom(forward, first=first, second=second, head=nn.Sequential(nn.Linear(72, 4), nn.BatchNorm1d(4)))
    )
    first[1].weight.data[::2] *= -1
    if form != "dense":
        sk.sparsify_(model, 0.4)
    check(
        sk.quantize_(model) if form == "int8" else model,
        torch.randn(3, 8, 6, 6),
        bound=ROUNDING if form == "int8" else 1e-5,
    )
    assert "batch_norm" not in calls(graphs[0])
    assert form != "int8" or not {"relu", "relu_", "iadd", "contiguous"} & set(calls(graphs[0]))


def test_a_batch_norm_over_tokens_or_of_the_batch_is_left_alone():
    model = nn.Sequential(
        nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Flatten(0, 1), nn.Linear(32, 32), nn.BatchNorm1d(32)
    )
    quantized(model)[4].train()
    check(model, torch.randn(2, 32, 32), bound=1e-5)
    assert model[4].num_batches_tracked == 2


@pytest.mark.parametrize("masking", ["fill", pytest.param("add", marks=pytest.mark.slow)])
def test_attention_that_is_written_out_reads_one_stacked_projection(graphs, masking):
    def forward(self, x, hidden):
        query, key, value = (
            each(x).view(*x.shape[:2], 4, 8).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        scores = query @ key.transpose(-2, -1) / math.sqrt(8)
        scores = (
            scores.masked_fill(hidden, -math.inf)
            if masking == "fill"
            else scores + hidden * -1e4 + x[0, :, 0]
        )
        return (scores.softmax(-1) @ value).transpose(1, 2).contiguous().view(x.shape)

    check(
        quantized(Custom(forward, **linears(*"qkv"))),
        3 * torch.randn(2, 9, 32),
        torch.ones(9, 9).triu(1).bool(),
    )
    assert len(products(graphs[0])) == 1
    assert "softmax" not in calls(graphs[0])


def test_projections_with_unequal_input_scales_stay_apart(graphs):
    model = quantized(Custom(lambda self, x: (self.a(x), self.b(x)), **linears(*"ab")))
    model.b.set_weight(model.b.int8_weight._replace(input_scales=torch.rand(32)))
    check(model, torch.randn(5, 32), bound=1e-6)
    assert len(products(graphs[0])) == 2


def test_writes_keep_their_order_and_reach_every_view():
    def forward(self, x):
        early = self.a(x)
        x.mul_(2)  # after the product has read it, and before the sum does
        total = early + x
        kept = self.b(total)
        view = total.view(-1)
        total += kept  # the residual is the one that is written to
        first, second = self.c(total), self.d(total)
        first.view(-1)[::2] = 0
        return view, first, second

    check(quantized(Custom(forward, **linears(*"abcd"))), torch.randn(5, 32), bound=1e-5)


def test_a_value_that_something_else_reads_is_not_absorbed():
    def forward(self, x):
        raw = self.a(x)
        hidden = self.b(raw.relu()).relu()
        total = self.c(hidden) + x[:1]
        return raw, hidden, total, self.norm(total)

    check(
        quantized(Custom(forward, norm=nn.LayerNorm(32), **linears(*"abc"))), torch.randn(5, 32), bound=1e-5
    )


def test_tokens_that_nothing_reads_are_left_out(graphs):
    def forward(self, x):
        x = self.norm(self.a(x) + x)
        return self.last(self.c(self.b(x).relu()) + x)[:, -1, :]

    model = Custom(forward, norm=nn.LayerNorm(32), last=nn.LayerNorm(32), **linears(*"abc"))
    check(quantized(model), torch.randn(3, 9, 32))
    steps = [node for node in graphs[0].nodes if node.op.startswith("call")]
    assert [node.target.__name__ for node in steps].index("getitem") == 0


def test_embeddings_are_summed_and_normed_in_one_step(graphs):
    def forward(self, ids):
        return self.norm(self.words(ids) + self.words(ids // 2) + self.places[None, : ids.shape[1]])

    places = nn.Parameter(torch.randn(20, 40))
    model = shaken(Custom(forward, words=nn.Embedding(200, 40), places=places, norm=nn.LayerNorm(40)))
    check(sk.quantize_(model), torch.randint(200, (3, 7)), bound=1e-6)
    assert not {"add", "layer_norm"} & set(calls(graphs[0]))


def test_work_on_sizes_is_remembered_unless_the_caller_could_change_it(graphs):
    def forward(self, x):
        written = torch.ones(len(x), 1)
        written += x[:, :1]
        return x * torch.arange(len(x))[:, None].float().cos() + written, torch.zeros(len(x))

    fused = sk.fuse(model := Custom(forward))
    for rows in 3, 3, 5, 3:
        got, expected = fused(x := torch.randn(rows, 4)), model(x)
        torch.testing.assert_close(got, expected)
        got[1].add_(1)
    assert "cos" not in calls(graphs[0])


def test_large_images_go_through_the_first_layers_one_at_a_time(graphs):
    def forward(self, x):
        x = self.a(x).relu()
        x = functional.max_pool2d(self.b(x) + x, 4)
        return self.c(x) + x.mean(0)

    layers = {"a": nn.Conv2d(3, 64, 3, padding=1), "b": nn.Conv2d(64, 64, 1), "c": nn.Conv2d(64, 64, 1)}
    check(quantized(Custom(forward, **layers)), torch.randn(3, 3, 64, 64))
    assert "image_by_image" in calls(graphs[0])
    assert len(products(graphs[0])) == 1


def test_a_weight_that_the_model_writes_to_is_read_afterwards():
    def forward(self, x):
        self.layers[1].running_mean.add_(1)
        return self.layers(x)

    model = shaken(Custom(forward, layers=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))))
    fused, x = sk.fuse(copy.deepcopy(model)), torch.randn(4, 8)
    for _ in range(2):
        torch.testing.assert_close(fused(x), model(x))


@pytest.mark.slow
def test_a_stock_encoder_keeps_its_int8_layers_and_its_padding(graphs):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1)
    with pytest.warns(UserWarning, match="never calls it"):
        model = quantized(
            Custom(lambda self, x, padding: self.encoder(x, src_key_padding_mask=padding), encoder=encoder)
        )
    check(model, torch.randn(2, 9, 32), torch.arange(9) >= torch.tensor([[9], [5]]))
    assert any(each.down for graph in graphs for each in products(graph))
