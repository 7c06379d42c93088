"""`probe`, and an `initialize` that fails, leave a model as it was, whatever it holds and does."""

import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from deep_state import deep_state
from flax import linen, nnx
from torch import nn
from torch_models import noise, stack

import meanfield as mf
from meanfield.frameworks import snapshots, torch_state

BATCH = noise(16, 20)


def refuse(*_):
    raise RuntimeError("frozen")


class FrozenConfig(OrderedDict):
    """As in diffusers: `clear` works, and nothing can be put back."""

    def __init__(self, **entries):
        for key, value in entries.items():
            OrderedDict.__setitem__(self, key, value)

    __setitem__ = __delitem__ = update = pop = refuse


class FrozenList(list):
    clear = extend = copy = __setitem__ = refuse


class Cache:
    def __init__(self):
        self.layers = [SimpleNamespace(keys=None)]


class Busy(nn.Module):
    """A stack whose forward pass writes to everything that it holds."""

    def __init__(self, fail_at=None):
        super().__init__()
        self.body, self.fail_at = stack(nn.Softplus, 3), fail_at
        self.config, self.sizes = FrozenConfig(width=32, names=["a"]), FrozenList([1, 2])
        self.counts, self.recent, self.kinds = Counter(a=2), deque([0], maxlen=2), {"a"}
        self.shared = self.body.shared = defaultdict(list, old=[1], other=[2])
        self.cache, self.tally, self.source = Cache(), np.zeros(2), torch.Generator()
        self.steps, self.missing = torch.zeros(()), torch.full((1,), torch.nan).expand(3)
        self.scale, self.shift = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))
        self.register_buffer("is_ready", torch.tensor(False))
        self.log = logging.getLogger("busy")
        self.body[0].register_forward_hook(lambda *_: None)

    def forward(self, x):
        assert (self.config["width"], self.counts["a"], self.steps, self.scale[0]) == (32, 2, 0, 1)
        self.config["names"].append("b")
        list.append(self.sizes, 3)
        self.counts.update("ab")
        self.recent.extend([1, 2])
        self.kinds.add("b")
        self.shared["old"] = self.shared.pop("old")
        self.shared["other"].append(self.shared["new"])
        self.cache.layers[0].keys = self.last = x
        self.tally += 1
        self.steps += torch.rand((), generator=self.source)
        self.scale.data.mul_(2)  # as ActNorm does on its first batch
        self.shift.data = torch.zeros(5)
        self.shift.requires_grad_(False)
        self.is_ready.fill_(True)
        self.extra = nn.Linear(1, 1)
        del self.log
        if self.fail_at and self.fail_at():
            raise KeyboardInterrupt
        return self.body(x)


@pytest.mark.parametrize("copied_at_first", [torch_state.MAX_KEPT_BYTES, 0])
def test_a_probe_leaves_no_trace(copied_at_first, monkeypatch):
    monkeypatch.setattr(torch_state, "MAX_KEPT_BYTES", copied_at_first)
    before = deep_state(model := Busy())
    assert mf.probe(model, BATCH).q == pytest.approx(mf.probe(model.body, BATCH).q)
    assert deep_state(model) == before


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.div_(2),  # as RWKV does in eval mode
        lambda weight: weight.data[1].zero_(),
        lambda weight: torch.mul(weight, 2, out=weight),
        lambda weight: torch._foreach_mul_([weight], 2),
    ],
)
def test_a_huge_model_is_copied_only_where_it_writes(write, monkeypatch):
    model, copied, restorer = stack(nn.Tanh, 3), [], torch_state._restorer
    model.register_forward_pre_hook(torch.no_grad()(lambda *_: (write(model[0].weight), None)[1]))
    monkeypatch.setattr(torch_state, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(torch_state, "_restorer", lambda part: copied.append(part) or restorer(part))
    before = deep_state(model)
    mf.probe(model, BATCH)
    assert deep_state(model) == before
    assert {part.data_ptr() for part in copied if len(part)} == {model[0].weight.data_ptr()}


def test_a_model_without_a_backward_pass_is_refused():
    with torch.inference_mode():
        for_inference = stack(nn.Tanh, 2)
    overwriting = stack(lambda: nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True)), 2)
    for model in (for_inference, overwriting):
        before = deep_state(model)
        with pytest.raises(mf.InputError, match="cannot take gradients"):
            mf.probe(model, BATCH, blocks="Linear")
        assert deep_state(model) == before


@pytest.mark.parametrize(("call", "run"), [("probe", 1), ("probe", 2), ("initialize", 4), ("initialize", 9)])
def test_nor_does_an_interrupted_call(call, run):
    runs = iter(range(1, 100))
    before = deep_state(model := Busy(lambda: next(runs) == run))
    with pytest.raises(KeyboardInterrupt):
        getattr(mf, call)(model, BATCH, **({"keep_activation": False} if call == "initialize" else {}))
    assert deep_state(model) == before


def test_initialize_changes_only_the_layers_that_it_names():
    before = deep_state(model := Busy())
    changed = mf.initialize(model, BATCH).changed
    differences = {path for path, value in deep_state(model).items() if before.get(path) != value}
    assert len(differences) == 2 * len(changed) == 8
    assert all(".body#" in path and path.endswith(" values") for path in differences)


def test_one_failure_in_restoring_does_not_stop_the_rest(monkeypatch):
    model, refill = Busy(), snapshots._refill
    monkeypatch.setattr(
        snapshots, "_refill", lambda base, *rest: (refuse if base is set else refill)(base, *rest)
    )
    before = deep_state(model)
    with pytest.raises(mf.InputError, match="frozen"):
        mf.probe(model, BATCH)
    model.kinds.remove("b")
    assert deep_state(model) == before


def test_a_models_own_random_generators_are_rewound():
    def generators():
        return [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    model = stack(nn.Tanh, 2)
    model.generators = generators()
    model.register_forward_pre_hook(lambda _, x: x[0] + sum(each.random() for each in model.generators))
    mf.probe(model, BATCH)
    assert [each.random() for each in model.generators] == [each.random() for each in generators()]


def test_a_cache_in_the_batch_is_left_alone():
    class Caching(nn.Sequential):
        def forward(self, x, cache):
            cache.layers.append(x)
            return super().forward(x)

    mf.probe(Caching(*stack(nn.Tanh, 2)), (BATCH, cache := Cache()))
    assert len(cache.layers) == 1


class InEquinox(eqx.Module):
    layers: list
    cache: Cache = eqx.field(static=True)

    def __call__(self, x):
        self.cache.layers[0].keys = x = self.layers[0](x)
        return self.layers[1](x)


class InNnx(nnx.Module):
    def __init__(self):
        self.layers, self.cache = nnx.List([nnx.Linear(20, 20, rngs=nnx.Rngs(n)) for n in range(2)]), Cache()

    __call__ = vars(InEquinox)["__call__"]


class InLinen(linen.Module):
    cache: Cache

    @linen.compact
    def __call__(self, x):
        self.cache.layers[0].keys = x = linen.Dense(20)(x)
        return linen.Dense(20)(x)


@pytest.mark.parametrize("framework", ["equinox", "nnx", "linen"])
def test_no_tracer_is_left_in_a_jax_models_cache(framework):
    keys, variables = jax.random.split(jax.random.key(0)), None
    if framework == "linen":
        model, variables = InLinen(Cache()), InLinen(Cache()).init(keys[0], BATCH.numpy())
    else:
        model = (
            InNnx()
            if framework == "nnx"
            else InEquinox([eqx.nn.Linear(20, 20, key=k) for k in keys], Cache())
        )
    assert len(mf.probe(model, BATCH, variables=variables).q) == 2
    with pytest.raises(mf.InputError, match="failed on batch"):
        mf.probe(model, BATCH[:, :3], variables=variables)
    assert model.cache.layers[0].keys is None
