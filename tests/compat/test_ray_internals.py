"""The private parts of Ray that we use, without starting it. A failure here means that Ray changed them."""

import inspect

import ray

from orchestrator.compat import ray as compat


def test_ray_starts_its_head_through_the_services_that_we_leave_out():
    node = ray._private.node.Node
    starting = inspect.getsource(node.start_head_processes) + inspect.getsource(node.start_ray_processes)
    with compat.bare_node(ray, agent_port=1):
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            assert f"self.{service}(" in starting
            assert getattr(node, service)(None) is None  # Ray's own would need a node


def test_only_the_raylet_gets_the_flags_that_replace_its_agents(monkeypatch):
    services = ray._private.services
    monkeypatch.setattr(services, "start_ray_process", lambda command, _kind: command)
    with compat.bare_node(ray, agent_port=1):
        flags = services.start_ray_process([], ray._private.ray_constants.PROCESS_TYPE_RAYLET)
        assert services.start_ray_process([], "gcs_server") == []
    rays_own = inspect.getsource(services.start_raylet).replace("-", "_")
    assert flags
    assert [flag for flag in flags if flag.partition("=")[0].lstrip("-") not in rays_own] == []


def test_the_token_can_be_forgotten_and_the_nodes_processes_listed_and_killed():
    compat.forget_token(ray)
    node = ray._private.node.Node
    assert hasattr(ray._private.worker, "_global_node") and hasattr(node, "live_processes")
    assert {"check_alive", "wait"} <= inspect.signature(node.kill_all_processes).parameters.keys()
