"""The toy does what its weights were set to do. Plain hooks check it, so no analyzer is trusted."""

import random
from collections import Counter

import pytest
import torch
from nnsight import NNsight

from nnsight_casebook import toys
from nnsight_casebook.errors import CasebookError

D_K = 100


@pytest.fixture(scope="module")
def model():
    return toys.induction_model()


def encode(model, texts):
    return model.tokenizer(list(texts), return_tensors="pt")["input_ids"]


@torch.no_grad()
def run(model, ids, role="inert", part="projection", replacement=None):
    """The logits, and one head's query, key, value or output, which is replaced if a replacement is given."""
    layer, head = map(int, toys.HEADS[role][1:].split("H"))
    module = getattr(model._module.blocks[layer].attention, part)
    seen = []

    def visit(heads):
        own = heads[..., head * D_K : (head + 1) * D_K]
        seen.append(own.clone())
        if replacement is not None:
            own[:] = replacement

    if part == "projection":
        hook = module.register_forward_pre_hook(lambda _, args: visit(args[0]))
    else:
        hook = module.register_forward_hook(lambda _, args, output: visit(output))
    with hook:
        return model._module(ids), seen[0]


def pattern(model, ids, role):
    """The weights that the forward pass really used."""
    found = []

    class Softmaxes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.softmax:
                found.append(result)
            return result

    with Softmaxes(), torch.no_grad():
        model._module(ids[None])
    layer, head = map(int, toys.HEADS[role][1:].split("H"))
    return found[layer][0, head]


class Experiment:
    def __init__(self, model, seed):
        task = toys.induction_task(seed=seed)
        self.model = model
        self.clean, self.corrupt = encode(model, task.clean), encode(model, task.corrupt)
        self.answer, self.foil = encode(model, task.answer), encode(model, task.foil)
        self.gaps = self.metric(self.clean) - self.metric(self.corrupt)

    def metric(self, ids, *edit):
        last = run(self.model, ids, *edit)[0][:, -1]
        return (last.gather(1, self.answer) - last.gather(1, self.foil))[:, 0]

    def recoveries(self, role, part="projection"):
        source = run(self.model, self.clean, role, part)[1]
        return (self.metric(self.corrupt, role, part, source) - self.metric(self.corrupt)) / self.gaps

    def cost(self, role, ablation):
        clean, corrupt = (run(self.model, ids, role)[1] for ids in (self.clean, self.corrupt))
        replacement = {"zero": 0, "mean": torch.cat([clean, corrupt]).mean(0), "resample": corrupt}[ablation]
        ablated = self.metric(self.clean, role, "projection", replacement)
        return float((self.metric(self.clean) - ablated).mean() / self.gaps.mean())


@pytest.fixture(scope="module", params=[0, 1])
def experiment(model, request):
    return Experiment(model, request.param)


def probe(distinct, in_front):
    tokens = torch.randperm(26, generator=torch.Generator().manual_seed(distinct))
    return torch.cat([tokens[25 : 25 + in_front], tokens[:distinct], tokens[:distinct]])


@pytest.mark.parametrize(
    ("role", "part", "expected"),
    [
        ("induction", "projection", 1),
        ("induction", "key", 1),
        ("induction", "query", 0),
        ("induction", "value", 0),
        ("previous_token", "projection", 1),
        ("duplicate_token", "projection", 0),
        ("generic", "projection", 0),
        ("inert", "projection", 0),
    ],
)
def test_recovery_is_as_built(experiment, role, part, expected):
    assert experiment.recoveries(role, part).tolist() == pytest.approx([expected] * 8, abs=0.01)


@pytest.mark.parametrize(("part", "reached"), [("key", True), ("query", False), ("value", False)])
def test_previous_token_head_reaches_only_the_key(model, experiment, part, reached):
    intact = run(model, experiment.clean, "induction", part)[1]
    projection = model._module.blocks[0].attention.projection
    with projection.register_forward_pre_hook(lambda _, args: args[0].index_fill(-1, torch.arange(D_K), 0)):
        without = run(model, experiment.clean, "induction", part)[1]
    assert torch.equal(intact, without) != reached


def test_only_zeroing_shows_the_generic_head(experiment):
    assert experiment.cost("generic", "zero") > 0.35
    assert experiment.cost("generic", "mean") == pytest.approx(0, abs=1e-6)
    assert experiment.cost("generic", "resample") == 0


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_inert_head_costs_nothing(experiment, ablation):
    assert experiment.cost("inert", ablation) == 0


def test_answer_is_likely_but_not_certain(model, experiment):
    chances = model(experiment.clean)[:, -1].softmax(-1).gather(1, experiment.answer)
    assert 0.8 < chances.min() < chances.max() < 0.96


def test_prompts_differ_a_little(experiment):
    assert 0.005 < experiment.gaps.std() / experiment.gaps.mean() < 0.1
    assert experiment.recoveries("induction").std() > 1e-5


@pytest.mark.parametrize("in_front", [0, 1])
@pytest.mark.parametrize("distinct", [12, 25])
def test_patterns_on_a_repeated_probe(model, distinct, in_front):
    ids = probe(distinct, in_front)
    for role, back, first_query in [
        ("previous_token", 1, 1),
        ("duplicate_token", distinct, distinct + in_front),
        ("induction", distinct - 1, distinct + in_front),
    ]:
        queries = torch.arange(first_query, len(ids))
        assert pattern(model, ids, role)[queries, queries - back].min() > 0.8, role
    uniform = torch.ones(len(ids), len(ids)).tril() / torch.arange(1, len(ids) + 1)[:, None]
    for role in ("generic", "inert"):
        assert (pattern(model, ids, role) - uniform).abs().sum(-1).max() < 0.2, role


def test_induction_head_copies_every_token(model):
    toy = model._module
    attention, own = toy.blocks[1].attention, slice(D_K, 2 * D_K)
    values = attention.value(toy.token_embedding.weight)[:, own]
    logits = toy.unembedding(values @ attention.projection.weight[:, own].T)
    assert logits.diag().min() > 1
    assert torch.equal(logits, logits.diag().diag())


def test_first_mlp_flags_repeats(model):
    with model.trace(encode(model, ["A B C A D B"])):
        written = model.blocks[0].mlp.output.save()
    assert written[0].sum(-1).round().tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("prompt", ["A B A", "A B C A", "Z " * 61 + "A B A", "A B " + "Z " * 61 + "A"])
def test_induction_anywhere_in_the_context(model, prompt):
    assert model.tokenizer.decode(model(encode(model, [prompt]))[0, -1].argmax()) == "B"


def test_later_tokens_change_no_earlier_logit(model):
    logits = model(encode(model, ["A B C A B", "A B C C A"]))
    assert torch.equal(logits[0, :3], logits[1, :3])


def test_unscaled_model_has_the_same_weights_and_saturates(model):
    unscaled = toys.induction_model(scaled=False)
    torch.testing.assert_close(unscaled._module.state_dict(), model._module.state_dict(), rtol=0, atol=0)
    ids = probe(20, 0)
    for role in ("previous_token", "duplicate_token", "induction"):
        assert pattern(model, ids, role)[20:].max() < 0.96
        assert pattern(unscaled, ids, role)[20:].amax(-1).min() > 0.9999


def test_tokenizer_adds_nothing_and_needs_no_spaces(model):
    assert isinstance(model, NNsight)
    assert model.tokenizer("A B Z")["input_ids"] == model.tokenizer("A BZ")["input_ids"] == [0, 1, 25]
    assert model.tokenizer.tokenize("A cat") == ["A", "<unk>"]


def test_global_random_state_is_left_alone():
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    toys.induction_model()
    toys.induction_task()
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state


def test_task_is_seeded_distinct_and_counterbalanced():
    task = toys.induction_task(n=200)
    assert len(set(task.clean)) == 200
    assert Counter(task.answer) == Counter(task.foil)
    assert toys.induction_task(n=200).clean == task.clean != toys.induction_task(n=200, seed=1).clean


@pytest.mark.parametrize("n", [0, -2, 2.5, True, 10**9])
def test_bad_count_is_refused(n):
    with pytest.raises(CasebookError, match="whole number"):
        toys.induction_task(n=n)
