import warnings
from functools import cache

import nnsight
import pytest
import torch
from hypothesis import HealthCheck, settings

from nnsight_casebook import Casebook
from nnsight_casebook.engine import sweep

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ndif-host", help="URL of an NDIF server that hosts distilbert/distilgpt2")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--ndif-host"):
        for item in items:
            if item.get_closest_marker("ndif"):
                item.add_marker(pytest.mark.skip(reason="needs --ndif-host"))


@pytest.fixture
def free_passes(monkeypatch):
    """Split batches as on a large model. A tiny one would run everything in one, and skip nothing."""
    monkeypatch.setattr(sweep, "PASS_COST", {False: 0, True: 0})


@pytest.fixture(scope="session", params=["cpu"] + ["cuda"] * torch.cuda.is_available())
def device(request):
    return request.param


@pytest.fixture(scope="session")
def pretrained(device):
    """A book on a model from the Hub, loaded once. Tests must leave the model as it is."""

    @cache
    def load(repo, task="text-generation", dtype=torch.float32):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Module .* has a submodule named")
            model = nnsight.TransformersModel(repo, task=task, dispatch=True, dtype=dtype, device=device)
        return Casebook(model, progress=False)

    return load


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("openai-community/gpt2")
