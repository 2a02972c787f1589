"""Models written in unusual ways: the right number, or a refusal."""

import nnsight
import pytest
import torch
import transformers
import zoo
from cases import open_case, same
from torch import nn

from nnsight_casebook import Casebook, CasebookError, Parts, Task

IDS = [5, 6, 7, 8, 9]


@pytest.fixture(scope="module")
def usual():
    return open_case("nanogpt")


def rewritten(path, forward, **options):
    """The hand-written model, with the code of the modules at a path replaced."""
    module = zoo.build("nanogpt")
    for part in [block.get_submodule(path[1:]) for block in module.stack] if path else [module]:
        part.__class__ = type("Rewritten", (type(part),), {"forward": forward})
    return Casebook(nnsight.NNsight(module), **{"example": IDS, **options})


def family(name, auto="AutoModelForCausalLM", **config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = getattr(transformers, auto).from_config(
            transformers.AutoConfig.for_model(name, **zoo.TOKEN_CONFIG, **config)
        )
        for weight in module.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    return module.eval()


def split(self, x):
    return self.a(x).unflatten(-1, (3, zoo.HEADS, -1)).unbind(2)


def with_einsums(self, x):
    q, k, v = split(self, x)
    pattern = zoo.causal_softmax(torch.einsum("bkhd,bqhd->bhqk", k, q) / zoo.HEAD_SIZE**0.5)
    mixed = torch.einsum("bkhd,bhqk->bqhd", v, pattern)
    return torch.einsum("bqhd,mhd->bqm", mixed, self.b.weight.unflatten(1, (zoo.HEADS, -1))) + self.b.bias


@pytest.mark.parametrize("sites", ["heads", "attn", "q", "k", "v", "pattern"])
def test_einsums_in_either_order_with_no_projection_module(usual, sites):
    same(
        rewritten(".mix", with_einsums).recovery(usual.task, sites).patched,
        usual.book.recovery(usual.task, sites).patched,
    )


def test_the_attention_itself_is_no_projection():
    with pytest.raises(CasebookError, match="not 4 heads side by side"):
        rewritten(".mix", with_einsums, parts=Parts(projection="mix", heads=4))


def test_transposed_scores_do_not_swap_queries_and_keys(usual):
    def forward(self, x):
        q, k, v = (part.transpose(1, 2) for part in split(self, x))
        return self.b((zoo.causal_softmax((k @ q.mT).mT / zoo.HEAD_SIZE**0.5) @ v).transpose(1, 2).flatten(2))

    book = rewritten(".mix", forward)
    same(book.recovery(usual.task, "v").patched, usual.book.recovery(usual.task, "v").patched)
    with pytest.raises(CasebookError, match="not one plain product"):
        book.recovery(usual.task, "q")


def test_scores_with_a_second_term_have_no_query_site():
    module = family(
        "deberta-v2",
        "AutoModelForMaskedLM",
        **zoo.DENSE,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
    )
    with pytest.raises(CasebookError, match="not one plain product"):
        Casebook(nnsight.NNsight(module)).recovery(Task([5, 6], [7, 6], 8), "k")


def test_an_mlp_that_is_no_module_is_not_credited_to_the_heads(usual):
    def forward(self, x):
        x = x + self.mix(self.n1(x))
        return x + nn.functional.linear(
            nn.functional.linear(self.n2(x), self.ff[0].weight).relu(), self.ff[2].weight
        )

    with pytest.raises(CasebookError, match="besides the attention and the MLP"):
        rewritten(".", forward).logit_attribution(IDS)


def hidden(self, idx):
    return self.last(self.through_stack(self.tok(idx) + self.pos.weight[: idx.shape[1]]))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, idx: (state := hidden(self, idx), self.out(state)),
        lambda self, idx: {"scores": self.out(hidden(self, idx)), "loss": None},
        lambda self, idx: self.out(hidden(self, idx)).log_softmax(-1),
        lambda self, idx: (self.out(hidden(self, idx)[:, [-1]]), None),
    ],
    ids=["state first", "dict", "log-probabilities", "last position only"],
)
def test_ways_to_return_logits(usual, forward):
    book, task = rewritten("", forward), usual.task[:2]
    same(book.recovery(task).patched, usual.book.recovery(task).patched)
    same(book.logit_lens(task).margin, usual.book.logit_lens(task).margin)
    with pytest.raises(CasebookError, match="context length of 64"):
        book.fingerprint([5] * 65)


def test_probabilities_are_not_taken_for_logits():
    with pytest.raises(CasebookError, match="returns probabilities"):
        rewritten("", lambda self, idx: self.out(hidden(self, idx)).softmax(-1))


def test_a_model_of_one_length_needs_prompts():
    book = rewritten("", lambda self, idx: self.out(self.through_stack(self.tok(idx) + torch.ones(5, 1))))
    with pytest.raises(CasebookError, match="Give it prompts"):
        book.fingerprint()
    assert (book.scale_check(IDS).verdict == "standard").all()


def test_dropout_that_ignores_eval_mode_is_refused():
    with pytest.raises(CasebookError, match="random even in eval mode"):
        rewritten(".n2", lambda self, x: nn.functional.dropout(x, 0.1))


def test_a_generator_that_looks_ahead_is_not_teacher_forced():
    book = Casebook(nnsight.NNsight(family("xlnet", d_model=48, n_layer=2, n_head=4, d_inner=80)))
    with pytest.raises(CasebookError, match="answers at 1 place"):
        book.recovery(Task([5, 6], [7, 6], [8, 9]), "mlp")


def test_a_classifier_that_pools_after_its_last_matrix():
    module = family("gpt2", "AutoModelForSequenceClassification", **zoo.GPT)
    book, logits = Casebook(nnsight.NNsight(module)), module(torch.tensor([IDS])).logits[0].detach()
    same(book.logit_attribution(IDS, "LABEL_1").logit, logits[1])
    same(book.logit_lens(IDS, 1).prob[0, -1], logits.softmax(-1)[1])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (
            "llama4_text",
            dict(zoo.WIDE, intermediate_size_mlp=80, num_local_experts=2, no_rope_layer_interval=2),
        ),
        ("recurrent_gemma", dict(zoo.SIZES, intermediate_size=80, lru_width=48, attention_window_size=8)),
    ],
)
def test_factors_by_position_do_not_trip_the_scale_check(name, config):
    ratio = Casebook(nnsight.NNsight(family(name, **config))).scale_check(IDS).ratio
    same(ratio.dropna("layer"), 1)
    assert ratio.notnull().any()


def test_keys_and_values_that_layers_share_rule_out_skipping(usual, free_passes):
    shared = []

    def forward(self, x):
        q, *own = (part.transpose(1, 2) for part in split(self, x))
        shared[:] = shared if len(shared) == 2 and self is second else own
        return self.b((zoo.causal_softmax(q @ shared[0].mT) @ shared[1]).transpose(1, 2).flatten(2))

    found = []
    for shortcuts in (True, False):
        module = zoo.build("nanogpt")
        for block in module.stack:
            block.mix.__class__ = type("Sharing", (zoo.FusedAttention,), {"forward": forward})
        second = module.stack[1].mix
        found.append(
            Casebook(nnsight.NNsight(module), example=IDS, shortcuts=shortcuts).recovery(
                usual.task, metric="kl"
            )
        )
    same(found[0].patched, found[1].patched)
    assert found[0].recovery.notnull().all()
    assert found[0].data.attrs["shortcuts_dropped"]["skip"] == "blocks share more than the residual stream"
