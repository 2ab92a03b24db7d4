from pathlib import Path

import pytest
import yaml

from cluster.deploy.pools import plan_pools
from cluster.deploy.preflight import check_models
from cluster.settings.loading import load_settings, parse_settings
from cluster.settings.schema import Settings
from workers.errors import StartupError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_lies_under_the_flags(tmp_path, encoding):
    text = "policy: off\r\n\r\nmax-model-len: 99\r\nverifiers: 2\r\nkv_cache_memory_bytes: 1GiB\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    settings = load_settings(tmp_path / "c.yaml", {"verifiers": "3", "max_model_len": "50"})
    wanted = Settings(policy="off", max_model_len=50, verifiers=3, kv_cache_memory_bytes=1 << 30)
    assert settings == wanted


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"verifers": 2}, "no setting 'verifers'. The nearest is 'verifiers'"),
        ({"policy": "fast"}, "'policy' cannot be 'fast': must be one of adaptive"),
        ({"verifiers": 0}, "'verifiers' cannot be 0"),
        (
            {"pools": {"a": {"max_replica": 2}}},
            "'pools.a.max_replica'. The nearest is 'max_replicas'",
        ),
        (
            {"pools": {"a": {"min_replicas": 3, "max_replicas": 2}}},
            "In pools.a, max_replicas is below",
        ),
        ({"pools": {"a": {"drafter": "lookup", "beside": "b"}}}, "b, which is no verifier pool"),
        ({"pools": {"drafter": {}}}, "The default drafter pool is called drafter"),
        ({"pools": {"verifier": {"drafter": "lookup"}}}, "cannot be called verifier"),
        (
            {"pools": {"a": {"drafter": "lookup", "beside": "verifier", "max_replicas": 2}}},
            "has that pool's size",
        ),
        ({"pools": {"a": {}}, "verifiers": 2}, "'verifiers' has no effect with the pool a"),
        (
            {"pools": {"a": {"drafter": "retrieval"}}, "drafter": "lookup"},
            "'drafter' has no effect with the pool a",
        ),
        ({"version": 2}, "has version 2"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(StartupError, match=message):
        parse_settings(values)


def test_a_config_may_name_the_earlier_default_drafter_beside_its_pools():
    settings = parse_settings({"drafter": "retrieval", "pools": {"a": {"drafter": "lookup"}}})
    assert settings.drafter_names == ["lookup"]


@pytest.mark.parametrize("given", [["http://a", "http://b"], ['["http://a", "http://b"]']])
def test_origins_may_be_given_as_for_vllm(given):
    assert parse_settings({"allowed_origins": given}).allowed_origins == ["http://a", "http://b"]


def test_a_drafter_beside_a_pool_gets_a_part_of_its_card_before_that_has_joined(target):
    pools = {"v": {"accelerator_type": "H20"}, "d": {"drafter": target, "beside": "v"}}
    settings = Settings(model=target, pools=pools, gpu_memory_utilization=0.8)
    [host] = plan_pools(settings, check_models(settings)[1], {"CPU": 2})
    limits = [pool.options.gpu_memory_utilization for pool in (host, *host.colocated)]
    assert (host.gpus, limits) == (1, pytest.approx([0.6, 0.8]))  # of one process, as they load


def test_a_key_that_is_set_twice_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text("version: '1'\nverifiers: 2\nverifiers: 3\n")
    with pytest.raises(StartupError, match="'verifiers' twice"):
        load_settings(tmp_path / "c.yaml", {})


def test_the_shipped_serve_config_is_the_default_application():
    config = yaml.safe_load(Path(__file__).parents[3].joinpath("infra/serve.yaml").read_text())
    assert parse_settings(config["applications"][0]["args"]) == Settings()


def test_a_context_beyond_the_model_is_refused(target):
    with pytest.raises(StartupError, match="only 512 positions"):
        check_models(Settings(model=target, max_model_len=513))


ONE_MACHINE = {"node:10.0.0.1": 1, "node:__internal_head__": 1}
TWO_MACHINES = ONE_MACHINE | {"node:10.0.0.2": 1}


@pytest.mark.parametrize(
    ("resources", "gpus", "threads"), [({"CPU": 8}, 0, 4), ({"CPU": 1, "GPU": 3}, 1, 1)]
)
def test_devices_are_shared_out(target, resources, gpus, threads):
    settings = Settings(model=target, drafter=target, verifiers=2)
    pools = plan_pools(settings, check_models(settings)[1], resources | TWO_MACHINES)
    assert [(p.gpus, p.options.threads, p.size.min_replicas) for p in pools] == [
        (gpus, threads, 2),
        (gpus, threads, 1),
    ]


@pytest.mark.parametrize(
    ("given", "resources", "beside"),
    [
        ({}, ONE_MACHINE, True),
        ({}, TWO_MACHINES | {"GPU": 8}, True),
        ({"drafter": "model"}, ONE_MACHINE | {"GPU": 2}, True),
        ({"drafter": "model"}, TWO_MACHINES | {"GPU": 2}, False),
        ({"drafter": "model", "verifiers": 2}, TWO_MACHINES | {"GPU": 2}, True),
        ({"drafters": 2}, ONE_MACHINE, False),
        ({"drafter": "model", "draft_ahead": True}, ONE_MACHINE, False),
        ({"pools": {"drafter": {"drafter": "retrieval"}}}, ONE_MACHINE, False),
    ],
)
def test_where_a_drafter_runs(target, given, resources, beside):
    settings = Settings(
        model=target, **{k: target if v == "model" else v for k, v in given.items()}
    )
    verifier, drafter = plan_pools(settings, check_models(settings)[1], resources)
    assert [drafter.name for drafter in verifier.colocated] == ["drafter"] * beside
    assert (drafter.name, drafter.size.min_replicas) == (
        "drafter",
        0 if beside else settings.drafters,
    )
