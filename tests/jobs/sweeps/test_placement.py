import pytest

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.placement.trials import Node, demand_of

GB = 10**9
LAPTOP, SERVER = Node(8, 0, 32 * GB), Node(16, 2, 64 * GB)


@pytest.mark.parametrize(
    ("device", "nodes", "trials", "parallel", "expected"),
    [
        ({}, [LAPTOP], 100, None, (8, 1, 0)),
        ({}, [LAPTOP], 2, None, (2, 4, 0)),
        ({}, [LAPTOP], 100, 1, (1, 8, 0)),
        ({}, [LAPTOP], 100, 3, (3, 2, 0)),
        ({}, [LAPTOP], 100, 20, (20, 1, 0)),
        ({"threads": 3}, [LAPTOP], 100, None, (2, 3, 0)),
        ({}, [Node(64, 0, 6 * GB)], 100, None, (4, 16, 0)),
        ({}, [SERVER], 100, None, (2, 8, 1)),
        ({}, [SERVER], 100, 5, (2, 8, 1)),
        ({"kind": "cpu"}, [SERVER], 100, 1, (1, 16, 0)),
        ({"gpus": 0.25}, [SERVER], 100, None, (8, 2, 0.25)),
        ({"gpus": 0.4}, [SERVER], 100, None, (4, 4, 0.4)),
        ({"gpus": 0.25}, [Node(2, 1, 32 * GB)], 100, None, (4, 1, 0.25)),
        ({"kind": "multi_gpu"}, [SERVER, SERVER], 100, None, (2, 16, 2)),
        ({}, [Node(0, 0, 0), LAPTOP, SERVER], 100, None, (2, 8, 1)),
    ],
)
def test_trials_fill_the_machines_and_divide_their_cores(device, nodes, trials, parallel, expected):
    demand = demand_of(DeviceSettings(**device), nodes, trials, parallel)
    assert (demand.slots(nodes), demand.threads, demand.gpus) == expected


@pytest.mark.parametrize("device", [{"kind": "multi_gpu", "gpus": 3}, {"threads": 17}])
def test_a_request_that_no_single_node_meets_is_refused_with_what_there_is(device):
    with pytest.raises(UserError, match="16 cores and 2 GPUs"):
        demand_of(DeviceSettings(**device), [SERVER, SERVER], 10, None)
