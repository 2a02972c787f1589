"""Every analyzer on every zoo model: the plain implementation's number, or the listed refusal."""

import math
from functools import wraps

import numpy as np
import pytest
import support
import torch
import zoo
from cases import open_book, open_case
from numpy.testing import assert_allclose
from plain import head_scores

from nnsight_casebook import CasebookError

pytestmark = pytest.mark.usefixtures("free_passes")

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module", params=zoo.NAMES)
def case(request, device):
    return open_case(request.param, device)


def analysis(name):
    def decorate(test):
        @wraps(test)
        def checked(case):
            if reason := support.REFUSED.get(case.name, {}).get(name):
                with pytest.raises(CasebookError, match=reason):
                    test(case)
            else:
                test(case)

        return checked

    return decorate


def attending(case):
    return [at for at, layer in enumerate(case.plain.layers) if layer.heads]


def assert_layers_match(case, part):
    data = case.book.recovery(case.task, part).data
    expected = [case.plain.patched(case.pairs, [(at, part, None, None)]) for at in data.layer.values]
    assert_allclose(data.patched, expected, **CLOSE)


@analysis("heads")
def test_heads(case):
    data = case.book.recovery(case.task).data
    assert_allclose(data.clean, [case.plain.score(pair, "clean") for pair in case.pairs], **CLOSE)
    assert_allclose(data.corrupt, [case.plain.score(pair, "corrupt") for pair in case.pairs], **CLOSE)
    for at, layer in enumerate(case.plain.layers):
        for head in (at % 2, 3):
            sites = [(at, "heads", head, None)]
            assert_allclose(
                data.patched[at, head],
                case.plain.patched(case.pairs, sites) if layer.heads else np.nan,
                **CLOSE,
            )
    if case.plain.kind == "seq2seq":
        found = case.book.recovery(case.task, ["L4X1", "L5.cross"]).patched
        sites = [(4, "cross_heads", 1, None), (5, "cross", None, None)]
        assert_allclose(found, [case.plain.patched(case.pairs, [site]) for site in sites], **CLOSE)


@analysis("heads")
def test_ablations_and_joint_patches(case):
    plain, pairs, layer = case.plain, case.pairs[:2], attending(case)[-1] if attending(case) else 0
    data = case.book.diagnose(case.task[:2], [f"L{layer}H2"]).data
    values = [plain.run(pair[side])[1][layer, "heads"] for pair in pairs for side in ("clean", "corrupt")]
    sources = {
        "zero": lambda key, now: 0 * now,
        "mean": lambda key, now: sum(values) / 4,
        "resample": "corrupt",
    }
    for name, source in sources.items():
        ablated = [plain.score(pair, "clean", [(layer, "heads", 2, None)], source) for pair in pairs]
        assert_allclose(data.ablated.sel(ablation=name)[0], ablated, **CLOSE)
    joint = case.book.compose(case.task, [f"L{layer}H1", "L0.mlp"]).patched_together
    assert_allclose(
        joint, plain.patched(case.pairs, [(layer, "heads", 1, None), (0, "mlp", None, None)]), **CLOSE
    )


@analysis("attn")
def test_attention_layers(case):
    assert_layers_match(case, "attn")


@analysis("mlp")
def test_mlps(case):
    assert_layers_match(case, "mlp")


@analysis("resid")
def test_residual_by_position(case):
    data = case.book.recovery(case.task, "resid", by_position=True).data
    shift = case.plain.kind == "seq2seq"  # Its last position is the decoder's.
    for layer, position in ((0, -4), (1, -3), (2, -4), (2, -1), (1, -7)):
        expected = case.plain.patched(case.pairs, [(layer, "resid", None, position)])
        assert_allclose(data.patched.sel(layer=layer, position=position - shift), expected, **CLOSE)
    if shift:
        expected = case.plain.patched(case.pairs, [(4, "resid", None, -1)])
        assert_allclose(data.patched.sel(layer=4, position=-1), expected, **CLOSE)
        assert data.recovery.sel(layer=4, position=-2).isnull()


@analysis("qkv")
def test_a_heads_inputs_together_are_the_head(case):
    head = f"L{attending(case)[-1] if attending(case) else 0}H1"
    together = {
        parts: case.book.compose(case.task, [f"{head}.{part}" for part in parts]).data
        for parts in (("q", "k", "v"), ("pattern", "v"), ("q", "k"))
    }
    if case.name != "qwen3_next":  # Its heads are gated by the stream after they attend.
        expected = case.plain.patched(case.pairs, [(attending(case)[-1], "heads", 1, None)])
        assert_allclose(together["q", "k", "v"].patched_together, expected, **CLOSE)
    assert_allclose(
        together["pattern", "v"].patched_together, together["q", "k", "v"].patched_together, **CLOSE
    )
    assert_allclose(together["q", "k"].patched_together, together["pattern", "v"].patched[0], **CLOSE)


@analysis("paths")
def test_paths_into_the_logits(case):
    data, last = case.book.paths(case.task, to="logits").data, len(case.plain.layers) - 1
    for layer in (case.plain.decoder_from, last):
        expected = case.plain.patched(case.pairs, [(layer, "heads", 2, None)], hold=True)
        assert_allclose(data.patched[layer, 2], expected, **CLOSE)


@analysis("screen")
def test_estimates_are_the_slope_of_a_small_patch(case):
    data = case.book.recovery(case.task[:2], "attn", method="attribution", top=0).data
    plain, step, slopes = case.plain, 0.004, []
    for pair in case.pairs[:2]:
        clean = plain.run(pair["clean"])[1]
        up, down = (
            plain.score(
                pair,
                "corrupt",
                [(1, "attn", None, None)],
                lambda key, now, by=by, clean=clean: now.lerp(clean[key], by),
            )
            for by in (step, -step)
        )
        slopes.append((up - down) / (2 * step))
    assert_allclose(
        data.estimate[1] * (data.clean - data.corrupt).mean(), np.mean(slopes), atol=2e-3, rtol=0.02
    )


@analysis("lens")
def test_lens(case):
    prompts, whole = [pair["clean"] for pair in case.pairs[1:]], case.plain.kind == "image"
    data = case.book.logit_lens(prompts, target=4, foil=2, positions=None if whole else "all").data
    for row, prompt in enumerate(prompts):
        logprobs = case.plain.lens(prompt).log_softmax(-1)
        logprobs = logprobs[:, None] if whole else logprobs
        found = data.isel(prompt=row, position=slice(-logprobs.shape[1], None))
        assert_allclose(found.logprob, logprobs[..., 4], **CLOSE)
        assert_allclose(found.margin, logprobs[..., 4] - logprobs[..., 2], **CLOSE)
        assert_allclose(found.entropy, -(logprobs.exp() * logprobs).sum(-1), **CLOSE)
        assert_allclose(found.kl, (logprobs[-1].exp() * (logprobs[-1] - logprobs)).sum(-1), **CLOSE)
        assert_allclose(found.top_prob, logprobs.topk(5).values.exp(), **CLOSE)
        assert_allclose(found.target_rank, (logprobs > logprobs[..., 4:5]).sum(-1) + 1, atol=1)


@analysis("direct")
def test_direct_attribution_leaves_nothing_over_but_biases(case):
    module, prompt = zoo.build(case.name), case.pairs[0]["clean"]
    with torch.no_grad():
        for path, weight in module.named_parameters():
            weight *= not path.endswith("bias")
    data = open_book(case.name, module=module).logit_attribution([prompt], target=4, foil=2).data
    logits = type(case.plain)(case.name, module).run(prompt)[0]
    logits = logits if logits.ndim == 1 else logits[case.plain.read_at(prompt)]
    parts = data.embedding + sum(data[name].sum("layer") for name in ("attn", "mlp", "cross") if name in data)
    assert_allclose([parts.item(), data.logit.item()], (logits[4] - logits[2]).item(), **CLOSE)


@analysis("fingerprint")
def test_fingerprint(case):
    tokens = case.plain.kind not in ("image", "features")
    prompt = [5, 9, 7, 5, 9, 8, 7, 5] if tokens else case.pairs[0]["clean"]
    data = case.book.fingerprint([prompt]).data
    for layer, pattern in case.plain.patterns(prompt).items():
        fed = prompt if tokens else range(pattern.shape[-1])
        if case.plain.kind == "seq2seq" and layer >= case.plain.decoder_from:
            fed = [case.plain.module.config.decoder_start_token_id, *prompt[:-1]]
        for kind, expected in head_scores(pattern, fed).items():
            assert_allclose(data.score.sel(kind=kind, layer=layer), expected, **CLOSE)


ROOT = math.sqrt(zoo.HEAD_SIZE)
RATIOS = {
    "gpt2_invlayer": [1, 1 / 2, 1 / 3],
    "gpt2_noscale": ROOT,
    "gpt_neo": ROOT,
    "t5": 4,
    "gemma2": math.sqrt(16 / 12),
    "gemma3_text": math.sqrt(16 / 12),
    "granite": 0.125 * ROOT,
    "deepseek_v3_yarn": (1 + 0.1 * math.log(4)) ** 2,
}


@analysis("scale")
def test_scale(case):
    prompt = case.pairs[0]["clean"]
    data = case.book.scale_check([prompt]).data.isel(layer=attending(case))
    expected = np.broadcast_to(np.reshape(RATIOS.get(case.name, 1), (-1, 1)), data.ratio.shape)
    assert_allclose(data.ratio, expected, rtol=1e-4)
    assert (data.verdict == np.where(expected == 1, "standard", "declared")).all()
    assert_allclose(
        data.rotary_gain, (1 + 0.1 * math.log(32)) ** 2 if case.name == "gpt_oss" else 1, rtol=1e-4
    )
    for layer, pattern in case.plain.patterns(prompt).items():
        rows = pattern[:, (pattern[0] > 0).sum(-1) > 1]
        assert_allclose(data.entropy.sel(layer=layer), torch.special.entr(rows).sum(-1).mean(-1), **CLOSE)


def test_sites_and_observers_in_the_users_trace(case):
    book, plain, pair, layer = case.book, case.plain, case.pairs[0], len(case.plain.layers) - 2
    inputs = torch.as_tensor(pair["corrupt"])[None]
    decoder = (
        {"decoder_input_ids": torch.tensor([[plain.module.config.decoder_start_token_id]])}
        if plain.kind == "seq2seq"
        else {}
    )
    source, at = book.record([pair["clean"]]), None if plain.kind == "masked" else -1
    with case.model.trace(inputs, **decoder) as tracer:
        lens = book.logit_lens(tracer, pair["answer"], pair["foil"], at)
        state = book[f"L{layer}.resid"].output.cpu().save()
        book.patch(f"L{layer}.attn", source)
    assert_allclose(state.detach()[0], plain.run(pair["corrupt"])[1][layer, "resid"][:, 0], **CLOSE)
    assert_allclose(lens.margin[0, -1], plain.patched([pair], [(layer, "attn", None, None)]), **CLOSE)


def test_no_shortcut_is_lost_without_a_reason(case):
    dropped = case.book.recovery(case.task, "attn").data.attrs["shortcuts_dropped"]
    failed = [name for name, why in dropped.items() if "raised" in why or "disagreed" in why]
    assert failed == (["rows"] if case.name == "bart" else [])  # It adds a bias to the whole vocabulary.


def test_the_docs_table_is_this_suites():
    assert support.PAGE.read_text() == support.page_with_table(), "Run python tests/support.py"
