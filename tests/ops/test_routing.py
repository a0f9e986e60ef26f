import json

import pytest
import torch

import sparsecl_kernels as sk
from sparsecl_kernels.benchmarks.calibration import fitting
from sparsecl_kernels.ops.machine import Machine
from sparsecl_kernels.ops.routing import forcing, table
from sparsecl_kernels.ops.sparse import costs
from sparsecl_kernels.runtime.extension import instruction_set, kernels
from tests.support import DTYPES, assert_rounded, exact


@pytest.fixture
def own_costs(tmp_path, monkeypatch):
    def forget():
        table.cost_table.cache_clear()
        costs.linear.choose.cache_clear()

    monkeypatch.setenv("SPARSECL_COSTS", str(path := tmp_path / "costs.json"))
    forget()
    yield path
    forget()


def shipped():
    return json.loads((table.SHIPPED / f"{instruction_set()}.json").read_text())


def route_of(layer, x):
    with sk.trace_routes() as choices:
        layer(x)
    return choices[0].route


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_a_vast_thin_matrix_is_never_made_dense(threaded, dtype, threads):
    for product in costs.FORWARD, costs.TRANSPOSED, costs.SAMPLED, costs.BOTH_GRADIENTS:
        for batch in 1, 4, 40, 4096:
            route = costs.linear.choose(kernels(), threads, dtype, product, batch, 10**5, 10**5, 10**7, False)
            assert route in (costs.TILED, costs.INDEXED)


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_full_matrix_and_a_large_batch_take_a_dense_product(threaded, threads):
    sizes = 1024, 2048, 2048, 2048**2, True
    route = costs.linear.choose(kernels(), threads, torch.float32, costs.FORWARD, *sizes)
    assert route in (costs.DENSE, costs.BLOCKED)


def test_half_precision_on_amx_goes_to_the_library_sooner():
    def ratio(amx):
        machine = Machine(16, 2, "converted", "dot products", amx, False)
        routes = costs.linear.routes(machine, costs.FORWARD, 256, 3072, 768, 500_000, False)
        measured = table.CostTable.read(table.SHIPPED / "avx512.json")
        return measured.seconds(routes[costs.DENSE], machine, 2) / measured.seconds(
            routes[costs.TILED], machine, 2
        )

    assert ratio(True) < 1 < ratio(False)


def test_every_route_of_every_op_has_its_costs(threaded):
    for dtype in DTYPES:
        for number in range(4):
            for call in fitting.drawn_calls(number, dtype):
                assert min(call.router.estimates(kernels(), 2, dtype, *call.sizes).values()) > 0


def test_a_trace_names_the_route_of_each_product_and_then_stops():
    layer, x = sk.nn.SparseLinear(300, 200, density=0.05), torch.randn(70, 300, requires_grad=True)
    with forcing(costs.TILED), sk.trace_routes() as choices:
        layer(x).sum().backward()
    layer(x)
    assert [(each.op, each.route, each.sizes["product"]) for each in choices] == [
        ("linear", "tiled", "forward"),
        ("linear", "tiled", "both gradients"),
    ]
    assert choices[0].sizes["batch"] == 70
    assert choices[0].seconds.keys() == {"tiled", "blocked", "dense"}


def test_a_users_costs_change_the_route_and_not_the_answer(own_costs):
    stored = shipped()
    for stages in stored["nanoseconds"]["float32"].values():
        stages["tiled forward"]["call"] = stages["blocked forward from values"]["call"] = 1e9
    own_costs.write_text(json.dumps(stored))
    layer, x = sk.nn.SparseLinear(300, 200, density=0.01), torch.randn(70, 300)
    assert route_of(layer, x) == "dense"
    assert_rounded(layer(x), layer.to_dense().double()(exact(x)))


def test_costs_from_another_instruction_set_are_passed_over(own_costs):
    own_costs.write_text(json.dumps({"environment": {"instruction_set": "other"}, "nanoseconds": {}}))
    assert route_of(sk.nn.SparseLinear(300, 200, density=0.01), torch.randn(70, 300)) == "tiled"


@pytest.mark.parametrize("text", [None, "", "[]", "{}", "stale"])
def test_a_bad_file_of_costs_is_named(own_costs, text):
    if text is not None:
        own_costs.write_text(json.dumps(shipped() | {"nanoseconds": {}}) if text == "stale" else text)
    with pytest.raises(ValueError, match=r"sparsecl calibrate") as error:
        sk.nn.SparseLinear(30, 20, density=0.1)(torch.randn(7, 30))
    assert str(own_costs) in str(error.value)


def test_the_fit_finds_the_costs_that_made_the_times():
    true = {"a": {"call": 3000.0, "entries": 0.5}, "b": {"call": 9000.0, "weights": 0.02, "idle": 0.0}}

    def timing(stage):
        terms = {term: 1 if term == "call" else 10 ** (6 * torch.rand(()).item()) for term in true[stage]}
        return fitting.Timing({stage: terms}, sum(true[stage][term] * n for term, n in terms.items()) / 1e9)

    samples = [{costs.TILED: timing("a"), costs.DENSE: timing("b")} for _ in range(30)]
    fitted = fitting.fit(samples)
    for stage, terms in true.items():
        assert fitted[stage] == pytest.approx(terms, rel=1e-2, abs=1e-6)
    assert {fitting.regret(sample, fitted) for sample in samples} == {1}


@pytest.mark.slow
def test_the_command_writes_costs_that_serve(own_costs, capsys):
    from sparsecl_kernels.cli import main

    with pytest.raises(SystemExit, match="0"):
        main(["calibrate", str(own_costs), "--cases", "50"])
    assert f"SPARSECL_COSTS={own_costs}" in capsys.readouterr().out
    assert route_of(sk.nn.SparseLinear(2048, 2048, density=0.02), torch.randn(256, 2048)) == "tiled"
    assert table.cost_table(kernels()).path == own_costs
