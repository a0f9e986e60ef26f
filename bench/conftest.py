import pytest
import torch
from targets import FIXED

from sparsecl_kernels.benchmarks.cases import CASES
from sparsecl_kernels.benchmarks.environment import describe_environment
from sparsecl_kernels.benchmarks.select import select_cases


def pytest_addoption(parser):
    parser.addoption("--case", action="append", default=[], help="a family, or words of a label")
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--all", action="store_true", help="add the slow and memory-hungry cases")


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    cases = select_cases(CASES, option("--case"), option("--device"), option("--all"))
    rows = [
        pytest.param(case, contender, id=f"{name}: {contender}")
        for case in cases
        for name in [f"{case.family}: {case.label}"]
        for contender in ("ours", *FIXED[case.device_type].get(name, ()))
    ]
    metafunc.parametrize(("case", "contender"), rows)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["sparsecl_kernels"] = describe_environment()


@pytest.fixture
def race(case):
    torch.manual_seed(0)
    built = case.build(torch.device(case.device_type))
    built.verify()
    return built
