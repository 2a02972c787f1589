"""The analyzers as interventions inside the user's own traces."""

import nnsight
import numpy as np
import pytest
import torch
import zoo
from cases import as_task, make_pairs, open_case, same, text, wrap
from plain import Plain

from nnsight_casebook import Casebook, CasebookError

LONG, SHORT, OTHER = [5, 9, 7, 5, 9, 8, 7], [11, 12, 11, 13], [21, 22, 23, 24, 25, 26, 27]
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


# Fused and eager attention, grouped queries, a flattened MLP, in-place sums, and tuples from blocks.
@pytest.fixture(scope="module", params=["gpt2", "llama", "opt", "falcon", "gemma2", "bloom"])
def case(request, device):
    return open_case(request.param, device)


@pytest.fixture(scope="module")
def gpt(device):
    return open_case("gpt2", device)


def logits_with(plain, prompt, key, change):
    return plain.run(prompt, edit=lambda here, tensor: change(tensor) if here == key else None)[0][-1]


def assert_same_observations(lens, heads, scale, book, prompt):
    same(lens.logprob, book.logit_lens([prompt], target=4, positions="all").logprob)
    alone = book.fingerprint([prompt])
    for name in ("score", "copying", "pattern"):
        same(heads.data[name], alone.data[name])
    for name in ("ratio", "entropy", "score_std"):
        same(scale.data[name], book.scale_check([prompt]).data[name])


def test_observers_are_scoped_to_their_invoke_and_see_its_writes(case):
    book, model = case.book, case.model
    with model.trace() as tracer:
        with tracer.invoke(text(LONG)):
            scale, heads = book.scale_check(tracer), book.fingerprint(tracer)
            lens = book.logit_lens(tracer, target=4, positions="all")
            book.ablate(["L1H2", "L0.mlp"])
        with tracer.invoke(text(SHORT)):
            padded = book.logit_lens(tracer, target=4, positions="all")
            padded_heads, padded_scale = book.fingerprint(tracer), book.scale_check(tracer)
    assert_same_observations(padded, padded_heads, padded_scale, book, SHORT)
    with model.edit() as (_, edited):
        book.ablate(["L0.mlp", "L1H2"])
    assert_same_observations(lens, heads, scale, Casebook(edited), LONG)
    ablated = [(0, "mlp", None, None), (1, "heads", 2, None)]
    same(
        lens.logprob[0, -1, -1],
        case.plain.score({"p": LONG, "answer": [4]}, "p", ablated, lambda _, now: 0 * now),
    )


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=["cached", "uncached"])
def test_generation_gives_one_entry_a_step(case, options):
    book = case.book
    with case.model.generate([text(LONG), text(SHORT)], **GREEDY, **options) as tracer:
        lens, heads, scale = book.logit_lens(tracer, 4), book.fingerprint(tracer), book.scale_check(tracer)
        ids = tracer.result.save()
    assert lens.data.sizes["step"] == heads.data.sizes["step"] == scale.data.sizes["step"] == 3
    so_far = [LONG + ids[0, 7:9].tolist(), SHORT + ids[1, 7:9].tolist()]
    same(lens.logprob.sel(step=2), book.logit_lens(so_far, 4).logprob)
    assert lens.token.sel(step=2, prompt=1).item() == text(so_far[1][-1:]).replace("w3", "<mask>")
    same(scale.ratio.sel(step=2), scale.ratio.sel(step=0))
    if not options:
        before = np.mean([case.plain.patterns(ids)[1][:, -1, -2] for ids in so_far], axis=0)
        same(heads.score.sel(step=2, kind="previous_token", layer=1), before)


def test_writes_at_one_step_of_a_generation(case):
    book = case.book
    with case.model.generate(text(LONG), **GREEDY) as tracer:
        lens = book.logit_lens(tracer, 4)
        for _ in tracer.iter[2]:
            book.ablate(["L1H0.q", "L2.mlp"])
        ids = tracer.result.save()
    with case.model.trace(ids[:, :9]) as tracer:
        whole = book.logit_lens(tracer, 4)
        book.ablate(["L1H0.q@-1", "L2.mlp@8"])
    same(lens.logprob.sel(step=2), whole.logprob)
    same(lens.logprob.sel(step=1), book.logit_lens(ids[:, :8], 4).logprob)


@pytest.mark.parametrize("site", ["L1H2", "L1.mlp", "L1.attn", "L1.resid"])
@pytest.mark.parametrize("position", ["", "@2", "@-1"])
@pytest.mark.parametrize("in_place", [True, False])
def test_sites_read_and_write_in_a_padded_invoke(case, site, position, in_place):
    book, part = case.book, site.partition(".")[2] or "heads"
    with case.model.trace() as tracer:
        with tracer.invoke(text(OTHER)):
            bystander = case.model.output.logits[0, -1].save()
        with tracer.invoke([text(LONG), text(SHORT)]):
            if in_place:
                book[site + position].output[:] *= -1
            else:
                book[site + position].output = -book[site + position].output
            logits = case.model.output.logits[:, -1].save()
    index = int(position[1:]) if position else slice(None), 2 * (part == "heads")
    same(
        logits, [logits_with(case.plain, ids, (1, part), lambda t: t[index].neg_()) for ids in (LONG, SHORT)]
    )
    same(bystander, case.plain.run(OTHER)[0][-1])


@pytest.mark.parametrize("site", ["L1H2", "L0.mlp@-1", "L1H3.k", "L1H0.v@2", "L2H1.pattern", "L1H1.q"])
def test_a_patch_in_a_trace_equals_the_sweep(case, site):
    book, task = case.book, as_task(make_pairs(case.plain, ((9, 1, 1, 1), (6, 2, 1, 1))))
    source = book.record(task.clean, sites=site)
    with case.model.trace([text(ids) for ids in task.corrupt]) as tracer:
        lens = book.logit_lens(tracer, task.answer, task.foil)
        book.patch(site, source)
    expected = book.recovery(task, [site]).patched[0]
    same(lens.margin[:, -1, 0], expected)
    same(book.evaluate(task, lambda: book.patch(site, source)).patched, expected)


@pytest.mark.parametrize("source", ["invoke", "prompts", "record inside", "edit", "generation"])
def test_sources_of_a_patch(gpt, source):
    book, model = gpt.book, gpt.model
    if source == "invoke":
        with model.trace() as tracer:
            with tracer.invoke(text(OTHER)):
                record = book.record(tracer)
            with tracer.invoke(text(LONG)):
                lens = book.logit_lens(tracer, 4)
                book.patch("L1H1", record)
    elif source == "edit":
        with model.edit() as (_, edited):
            book.patch("L1H1", book.record(text(OTHER)))
        lens = Casebook(edited).logit_lens(text(LONG), 4)
    elif source == "generation":
        with model.generate(text(OTHER), **GREEDY) as tracer:
            record = book.record(tracer)
        assert len(record["L1H1"][0]) == 9
        with model.trace(text(LONG)) as tracer:
            lens = book.logit_lens(tracer, 4)
            book.patch("L1H1", record)
    else:
        with model.trace(text(LONG)) as tracer:
            lens = book.logit_lens(tracer, 4)
            model.transformer.h[0].output.save()
            book.patch("L1H1", text(OTHER) if source == "prompts" else book.record(text(OTHER)))
    same(
        lens.logprob[0, -1],
        gpt.plain.patched([{"clean": OTHER, "corrupt": LONG, "answer": [4]}], [(1, "heads", 1, None)]),
    )


def test_mean_ablation_in_a_trace_equals_the_diagnosis(gpt):
    book, task = gpt.book, as_task(make_pairs(gpt.plain, ((9, 1, 1, 1), (6, 2, 1, 1))))
    with gpt.model.trace([text(ids) for ids in task.clean]) as tracer:
        lens = book.logit_lens(tracer, task.answer, task.foil)
        book.ablate("L1H1", to="mean", source=task.clean + task.corrupt)
    same(lens.margin[:, -1, 0], book.diagnose(task, "L1H1", "mean").ablated[0, 0])


def test_evaluate_scores_a_steering_vector_at_the_prompts_end(gpt):
    book, vector = gpt.book, torch.linspace(-1, 1, zoo.WIDTH)

    def steer(model):
        book["L1.resid@-1"].output += vector.to(model.device)

    expected = [
        gpt.plain.score(pair, "corrupt", [(1, "resid", None, -1)], lambda _, now: now + vector)
        for pair in gpt.pairs
    ]
    data = book.evaluate(gpt.task, steer).data
    same(data.patched, expected)
    same(data.recovery, (np.mean(expected) - data.corrupt.mean()) / (data.clean - data.corrupt).mean())


def test_evaluate_refuses_a_last_position_that_a_long_answer_would_move(gpt):
    def steer(model):
        model.transformer.h[1].input[:, -1, :5] += 1

    with pytest.raises(CasebookError, match="not the prompt's last token"):
        gpt.book.evaluate(gpt.task, steer)
    assert abs(gpt.book.evaluate(gpt.task[:2], steer).recovery) > 1e-3


def test_a_record_cannot_patch_the_positions_of_a_long_answer(gpt):
    with pytest.raises(CasebookError, match="a record has only the prompts'"):
        gpt.book.evaluate(gpt.task, lambda: gpt.book.patch("L1H1", gpt.task.clean))
    found = gpt.book.evaluate(gpt.task, lambda: gpt.book.patch("L1H1@-1", gpt.task.clean))
    same(found.patched, gpt.book.recovery(gpt.task, "L1H1@-1").patched[0])
    with pytest.raises(CasebookError, match="outside this record"):
        gpt.book.record([LONG])["L1H1@30"]


def test_a_mask_given_by_position_and_an_output_that_is_a_tuple():
    model = nnsight.NNsight(zoo.build("llama"))
    book, ids = Casebook(model), torch.tensor([LONG, [*SHORT, 0, 0, 0]])
    with model.trace(ids, ids != 0, labels=ids, return_dict=False) as tracer:
        lens, heads = book.logit_lens(tracer, 4), book.fingerprint(tracer)
    same(lens.logprob, book.logit_lens([LONG, SHORT], 4).logprob)
    same(heads.score, book.fingerprint([LONG, SHORT]).score)


def test_a_row_that_has_ended_is_left_out_of_later_steps(gpt):
    book, model = gpt.book, gpt.model
    end = model.generate(text(SHORT), **GREEDY)[0, len(SHORT)].item()
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": end}
    with model.generate([text(OTHER), text(SHORT)], **options) as tracer:
        lens, heads = book.logit_lens(tracer), book.fingerprint(tracer)
        for _ in tracer.iter[1]:
            book.ablate("L0H0@-1")
    with model.generate(text(OTHER), **options) as tracer:
        alone = book.fingerprint(tracer)
        for _ in tracer.iter[1]:
            book.ablate("L0H0@-1")
    assert lens.prob[:, :, -1, 0].notnull().values.tolist() == [[True, True], [True, False], [True, False]]
    same(heads.score[1:], alone.score[1:])


def test_later_edits_in_place_leave_what_was_seen(gpt):
    book, model = gpt.book, gpt.model
    with model.trace(text(LONG)) as tracer:
        lens, record = book.logit_lens(tracer, 4), book.record(tracer)
        state = model.transformer.h[0].output
        logits = model.output.logits.save()
        state[:] = 0
    logits.data[:] = 0
    same(lens.logprob, book.logit_lens([LONG], 4).logprob)
    same(record["L1.resid"][0], gpt.plain.run(LONG)[1][1, "resid"][:, 0])


def test_gradients_flow_through_a_site_beside_the_observers(gpt):
    book, model, found = gpt.book, gpt.model, []
    for observed in (True, False):
        with model.trace(text(LONG)) as tracer:
            if observed:
                heads = book.scale_check(tracer)
            nudge = torch.zeros(12, requires_grad=True, device=model.device)
            book["L1H1.q"].output = book["L1H1.q"].output + nudge
            model.output.logits[0, -1, 4].backward()
            found.append(nudge.grad.cpu())
    model.zero_grad()
    assert found[0].abs().max() > 1e-3
    same(*found)
    assert (heads.verdict == "standard").all()


def test_nothing_stays_on_the_model(gpt):
    book, model = gpt.book, gpt.model
    before = [set(vars(part)) for part in (model, *model._module.modules())]
    with model.trace(text(LONG)) as tracer:
        book.logit_lens(tracer), book.fingerprint(tracer), book.scale_check(tracer), book.ablate("L0H0.q")
    assert [set(vars(part)) for part in (model, *model._module.modules())] == before
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model._module.modules())
    assert not model.interleaver.mediators
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_failed_or_stopped_trace_has_no_result_and_leaves_no_mode(gpt):
    book, model, kept = gpt.book, gpt.model, []

    def fail():
        with model.trace(text(LONG)) as tracer:
            kept.append(book.fingerprint(tracer))
            model.transformer.h[1].attn.c_attn.output.no_such_method()

    with pytest.raises(AttributeError):
        fail()
    with model.trace(text(LONG)) as tracer:
        kept.append(book.logit_lens(tracer))
        model.transformer.h[1].output.save()
        tracer.stop()
    for result in kept:
        with pytest.raises(CasebookError, match="only a part of the run"):
            _ = result.data
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_every_analyzer_works_in_a_session(gpt):
    book, model, task = gpt.book, gpt.model, gpt.task
    with model.session():
        swept, diagnosis, joint = (
            book.recovery(task),
            book.diagnose(task, "mlp"),
            book.compose(task, "L0H0, L1H1"),
        )
        alone, heads, scale = book.logit_lens(task.clean), book.fingerprint(), book.scale_check()
        with model.trace(text(LONG)) as tracer:
            lens = book.logit_lens(tracer, 4)
        between = nnsight.save(lens.logprob.values)
    same(between, book.logit_lens([LONG], 4).logprob)
    same(swept.recovery, book.recovery(task).recovery)
    same(diagnosis.effect, book.diagnose(task, "mlp").effect)
    same(joint.together, book.compose(task, ["L0H0", "L1H1"]).together)
    same(alone.kl, book.logit_lens(task.clean).kl)
    same(heads.score, book.fingerprint().score)
    same(scale.entropy, book.scale_check().entropy)


def test_the_lens_uses_an_edited_tail(gpt):
    with gpt.model.edit() as (_, edited):
        edited.transformer.h[0].mlp.output[:] = 0
        edited.transformer.ln_f.output[:] *= 2
    module = zoo.build("gpt2")
    with torch.no_grad():
        for weight in module.transformer.h[0].mlp.c_proj.parameters():
            weight *= 0
        for weight in module.transformer.ln_f.parameters():
            weight *= 2
    same(
        Casebook(edited).logit_lens([LONG], 4).logprob[0, :, 0],
        Plain("gpt2", module).lens(LONG)[:, -1].log_softmax(-1)[:, 4],
    )


def test_a_hook_on_the_last_block_reaches_only_the_last_layer(gpt):
    module = zoo.build("gpt2")
    module.transformer.h[2].register_forward_hook(lambda _, args, output: output + torch.arange(zoo.WIDTH))
    found = Casebook(wrap("gpt2", module)).logit_lens([LONG], 4).logprob[0, :, 0]
    same(found[:3], gpt.book.logit_lens([LONG], 4).logprob[0, :3, 0])
    same(found[3], Plain("gpt2", module).run(LONG)[0][-1].log_softmax(-1)[4])


def test_the_lens_refuses_a_tail_that_one_trace_changed(gpt):
    with gpt.model.trace(text(LONG)) as tracer:
        lens = gpt.book.logit_lens(tracer)
        gpt.model.transformer.ln_f.output[:] *= 2
    with pytest.raises(CasebookError, match="doesn't give this run's real logits"):
        _ = lens.data


def test_beams_are_refused(gpt):
    with gpt.model.generate(text(LONG), num_beams=2, **GREEDY) as tracer:
        lens = gpt.book.logit_lens(tracer)
    with pytest.raises(CasebookError, match="Leave out beams"):
        _ = lens.data


MISTAKES = {
    "sweep": (lambda case, tracer: case.book.recovery(case.task), "Move it out of the `with` block"),
    "prompts": (lambda case, tracer: case.book.logit_lens("w5"), "pass its tracer"),
    "early": (lambda case, tracer: case.book.logit_lens(tracer).data, "Read it after the `with` block"),
    "late": (
        lambda case, tracer: [case.book.ablate("L0H0"), case.book.fingerprint(tracer)],
        "top of the block",
    ),
    "order": (
        lambda case, tracer: [case.book.ablate("L2H0"), case.book.ablate("L0H0")],
        "already run past L0H0",
    ),
    "length": (lambda case, tracer: case.book.patch("L0H0", [SHORT]), "4 tokens, and row 0 has 7.*L0H0@-1"),
    "count": (lambda case, tracer: case.book.patch("L0H0", [LONG, OTHER]), "source has 2 prompts"),
    "position": (lambda case, tracer: case.book.ablate("L0H0@7"), "doesn't compute that position"),
    "model": (lambda case, tracer: case.other.ablate("L0H0"), "another model"),
}


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES.values(), ids=MISTAKES)
def test_a_call_in_the_wrong_place_says_what_to_do(gpt, mistake, advice):
    gpt.other = open_case("llama").book

    def run():
        with gpt.model.trace(text(LONG)) as tracer:
            mistake(gpt, tracer)

    with pytest.raises(CasebookError, match=advice):
        run()


def test_calls_outside_a_block_say_where_they_belong(gpt):
    def outside_an_invoke():
        with gpt.model.trace() as tracer:
            gpt.book.logit_lens(tracer)

    for call in (outside_an_invoke, lambda: gpt.book.ablate("L0H0"), lambda: gpt.book["L0H0"].output):
        with pytest.raises(CasebookError, match="belongs inside an open"):
            call()
