import gc
import os
from functools import cache, partial
from pathlib import Path

import pytest

# Tiny models are quickest on one thread, here and in the processes that tests start.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@cache
def best_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: runs its models on the CPU even if there is a GPU")


def pytest_report_header():
    return f"models run on: {best_device()}"


@pytest.fixture(scope="session", autouse=True)
def same_expectations_on_every_machine():
    """The tolerances are float32's, and the expected values are computed on the CPU."""
    import torch

    from nbutils.model import placement

    anywhere = partial(torch.testing.assert_close, check_device=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "is_fast_at_bf16", lambda device: False)
        patch.setattr(torch.testing, "assert_close", anywhere)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collection():
    """Every load of a model collects garbage. Spare it the libraries' millions of objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def not_the_users_cache(tmp_path_factory):
    os.environ["UNLEARN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_scores_from_other_tests(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of the given architecture."""
    import tiny

    @cache
    def make(architecture="gpt2", seed=0):
        return str(tiny.save(tmp_path_factory.mktemp(architecture), architecture, seed))

    return make


@pytest.fixture
def smoke(tiny_model, tmp_path, request):
    """The smoke preset on a tiny model, with changes; write dotted keys with two underscores."""
    from nbutils.presets import load_params
    from nbutils.registry import DEFAULT_BENCHMARKS

    def make(architecture="gpt2", **changes):
        given = {"model": tiny_model(architecture), "output_dir": str(tmp_path / "run")}
        needs_cpu = request.node.get_closest_marker("cpu") or changes.get("num_processes", 1) > 1
        given["compute.device"] = "cpu" if needs_cpu else best_device()
        given["compute.precision"] = "float32"  # stated, for the processes that tests start
        given["evaluation.benchmarks"] = DEFAULT_BENCHMARKS  # quicker; a test may list more
        return load_params("smoke", given | {k.replace("__", "."): v for k, v in changes.items()})

    return make


@pytest.fixture
def load(smoke):
    from nbutils.model.loading import load_model

    return lambda architecture="gpt2", **changes: load_model(smoke(architecture, **changes))


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("UNLEARN_DATA_DIR"):
        pytest.skip("set UNLEARN_DATA_DIR to a folder with the public data")
    return Path(os.environ["UNLEARN_DATA_DIR"]).resolve()


@pytest.fixture
def no_plugins():
    """Forget the plug-ins that a test registers."""
    from nbutils import registry

    yield
    for known in (registry.methods, registry.benchmarks):
        for name in [name for name, entry in known.items() if not entry.built_in]:
            del known[name]
