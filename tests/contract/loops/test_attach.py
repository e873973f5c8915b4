"""A loop that stays the user's own trains as it did, in less memory."""

import copy
import gc
import itertools
import pickle
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import leanstep
from tests import models, plain
from tests.contract.loops.support import Seen, in_half

REDO = {"activation_checkpointing": {}, "lean_update": {"slice_bytes": 1024}}
MODULE_CALL = nn.Module.__call__


def attached(seen, model, optimizer, budget, **options):
    seen.lean = budget and leanstep.attach(model, optimizer, budget=budget, **options)


def same_under(plan, loop, build=lambda: models.tower(), optimizer=plain.adamw, tolerance=1e-3, **options):
    """Compare `loop(model, optimizer, log)` alone and under a given plan."""
    runs = []
    for budget in (None, "1GiB"):
        torch.manual_seed(0)
        model, seen = build(), Seen()
        built = optimizer(model)
        attached(seen, model, built, budget, plan=plan, **options)
        runs.append(seen.watch(model, lambda: loop(model, built, seen.log)))  # noqa: B023
    runs[0].assert_same(runs[1], tolerance)
    return runs[1]


def simple(model, optimizer, log, steps=3):
    for step in range(steps):
        loss = models.classify(model, models.labelled()(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(loss.item())


def test_a_loop_with_clipping_accumulation_and_a_schedule():
    def train(budget):
        model, make_batch, loss_fn = models.language(rows=16, length=48)()
        optimizer, seen = plain.adamw(model), Seen()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        attached(seen, model, optimizer, budget)

        def loop():
            for step in range(6):
                loss = loss_fn(model, make_batch(step)) / 2
                loss.backward()
                seen.log.append(loss.item())
                if step % 2:
                    seen.log.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
                    optimizer.step()
                    seen.log.append(model.embed.weight.grad.norm().item())
                    scheduler.step()
                    optimizer.zero_grad()

        return seen.watch(model, loop)

    report = in_half(train).lean.report()
    assert report.fits
    assert report.verification.status == "verified"
    assert "clip the gradients" in plain.row(report, "update_in_backward").reason


def test_an_accelerate_loop():
    from accelerate import Accelerator

    def train(budget):
        accelerator, seen = Accelerator(cpu=True, gradient_accumulation_steps=2), Seen()
        model = models.tower(depth=6)
        batches = [models.labelled(512)(step) for step in range(6)]
        model, optimizer = accelerator.prepare(model, plain.adamw(model))
        attached(seen, model, optimizer, budget)

        def loop():
            for batch in batches:
                with accelerator.accumulate(model):
                    loss = models.classify(model, batch)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        seen.log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                    optimizer.step()
                    optimizer.zero_grad()
                    seen.log.append(loss.item())

        return seen.watch(model, loop)

    in_half(train)


def test_a_gan_shares_one_budget():
    def train(budget):
        maker = models.tower(depth=4, outputs=16, extra=lambda: [nn.BatchNorm1d(64)])
        judge = models.tower(depth=4, outputs=1, extra=lambda: [nn.Dropout(0.1)])
        optimizers, seen = [plain.adamw(maker), plain.adamw(judge)], Seen()
        attached(seen, [maker, judge], optimizers, budget)

        def judged(x, label):
            scores = judge(x).view(-1)
            loss = F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))
            loss.backward()
            seen.log.append(loss.item())

        def loop():
            for _ in range(3):
                judge.zero_grad()
                judged(torch.randn(1024, 16) + 1, 1)
                fake = maker(torch.randn(1024, 16))
                judged(fake.detach(), 0)
                optimizers[1].step()
                maker.zero_grad()
                judged(fake, 1)
                optimizers[0].step()

        return seen.watch(nn.ModuleList([maker, judge]), loop)

    in_half(train)


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, lr=1e-3, eps=1e-4)]


def test_muon_with_adamw():
    def train(budget):
        model, seen = models.tower(depth=6), Seen()
        optimizers = muon_and_adamw(model)
        attached(seen, model, optimizers, budget)

        def loop():
            for step in range(3):
                loss = models.classify(model, models.labelled(512)(step))
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                seen.log.append(loss.item())

        return seen.watch(model, loop)

    in_half(train, tolerance=2e-2)  # Muon works in bf16, so a rounding in a gradient can show


def test_the_loop_may_evaluate_save_and_load_in_between():
    def loop(model, optimizer, log):
        simple(model, optimizer, log, 2)
        saved = copy.deepcopy((pickle.loads(pickle.dumps(model)).state_dict(), optimizer.state_dict()))
        with torch.inference_mode():
            log.append(model.eval()(torch.ones(3, 16)))
        log.append(model(torch.ones(2, 16)))  # with a graph that is never used
        simple(model.train(), optimizer, log, 1)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        simple(model, optimizer, log, 2)

    same_under(REDO, loop, lambda: models.tower(extra=lambda: [nn.BatchNorm1d(64), nn.Dropout(0.2)]))


def test_a_kept_graph_a_gradient_penalty_and_two_calls():
    def loop(model, optimizer, log):
        for step in range(3):
            x, labels = models.labelled()(step)
            first, second = model(x.requires_grad_()), model(x + 1)
            (slope,) = torch.autograd.grad(first.sum(), x, create_graph=True)
            optimizer.zero_grad(set_to_none=False)
            slope.square().mean().backward(retain_graph=True)
            F.cross_entropy(first + second, labels).backward()
            optimizer.step()
            log.append(x.grad)

    same_under(REDO, loop)


def test_a_closure_a_scaler_and_step_hooks():
    def loop(model, optimizer, log):
        optimizer.register_step_pre_hook(lambda *_: log.append(model[0].weight.sum().item()))
        optimizer.register_step_post_hook(
            lambda own, *_: log.append(own.param_groups[0]["params"][0].grad.sum())
        )
        scaler = torch.amp.GradScaler("cpu", init_scale=64)

        def closure():
            optimizer.zero_grad()
            loss = models.classify(model, models.labelled()(0))
            loss.backward()
            return loss

        for step in range(3):
            log.append(optimizer.step(closure).item())
            optimizer.zero_grad()
            loss = models.classify(model, models.labelled()(step)) * (float("inf") if step == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    same_under(REDO, loop)


def test_planning_inside_a_closure_keeps_the_accumulated_gradients():
    def loop(model, optimizer, log):
        def backward(rows):
            models.classify(model, models.labelled(rows)(0)).backward()

        backward(8)
        optimizer.step(lambda: backward(64))
        log.append(model[0].weight.grad)

    same_under(REDO, loop)


def test_a_recomputed_block_reads_what_it_read_in_the_call():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.ticks, self.table = itertools.count(1), numpy.ones(50_000)

        def forward(self, x):
            return (x * float(self.table[0] + next(self.ticks))).tanh()

    def loop(model, optimizer, log):
        for step in range(3):
            loss = models.classify(model, models.labelled()(step))
            model[1].body[2].table[0] += 1
            loss.backward()
            optimizer.step()
            log.append(loss.item())

    same_under(REDO, loop, lambda: models.tower(depth=2, extra=lambda: [Scaled()]))


def test_a_model_that_is_not_attached_keeps_its_own_gradients():
    def loop(model, optimizer, log):
        other = models.tower(5, 1, extra=lambda: [nn.BatchNorm1d(20)])
        for step in range(3):
            x, labels = models.labelled()(step)
            F.cross_entropy(other(model(x)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        log += [*(weight.grad for weight in other.parameters()), *other.buffers()]

    same_under(REDO, loop)


def test_planning_adds_nothing_to_the_loops_totals():
    def loop(model, optimizer, log):
        log += [torch.zeros(()), torch.zeros(5)]
        for step in range(3):
            x, labels = models.labelled()(step)
            scores = model(x)
            loss = F.cross_entropy(scores, labels)
            log[0] += loss.detach()
            log[1][scores.argmax(1).unique()] += 1
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    same_under(REDO, loop)


def test_tiles_reach_into_the_loops_own_loss():
    def train(budget):
        model, seen = models.tower(depth=1, outputs=16), Seen()
        optimizer = plain.sgd(model)
        attached(seen, model, optimizer, budget)

        def loop():
            for step in range(3):
                x, _ = models.labelled(768)(step)
                scores = model(x) @ model(x + 0.1).T
                loss = F.cross_entropy(scores, torch.arange(len(x)))
                del scores
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                seen.log.append(loss.item())

        return seen.watch(model, loop)

    assert "tiling" in in_half(train).strategies()


def test_logits_can_be_read_after_the_update():
    def loop(model, optimizer, log):
        kept = []
        for step in range(4):
            tokens = torch.randint(301, (4, 12))
            logits = model(tokens)
            F.cross_entropy(logits.transpose(1, 2), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            kept += [logits] * (step == 2)
            log += [logits.max(-1).values] if step == 3 else []
        log += [kept[0].std()]

    lean = same_under({"sliced_loss": {}}, loop, lambda: models.LanguageModel(301, 16, 1), plain.sgd)
    assert "sliced_loss" in lean.strategies()


def test_batches_of_changing_size():
    def train(budget):
        model, seen = models.tower(depth=6), Seen()
        optimizer = plain.sgd(model)
        attached(seen, model, optimizer, budget)

        def loop():
            for step, rows in enumerate((40, 40, 600, 300, 600, 7)):
                loss = models.classify(model, models.labelled(rows)(step))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                seen.log.append(loss.item())

        return seen.watch(model, loop)

    in_half(train)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_shows_the_loop_true_gradients(precision, dtype):
    model = models.tower()
    reference, (x, labels) = copy.deepcopy(model), models.labelled()(0)
    with leanstep.attach(model, plain.sgd(model), mixed_precision=precision):
        for _ in range(2):
            scores = model(x)
            F.cross_entropy(scores, labels).backward()
    with torch.autocast("cpu", dtype):
        expected = reference(x).float()
    (2 * F.cross_entropy(expected, labels)).backward()
    assert torch.equal(scores, expected)
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad, rtol=0.05, atol=1e-3)


class RunsOut(TorchDispatchMode):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is self.operator:
            self.operator = None
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return op(*args, **(kwargs or {}))


def test_a_forward_pass_that_runs_out_of_memory_is_retried():
    def loop(model, optimizer, log):
        simple(model, optimizer, log)
        with RunsOut(torch.ops.aten.gelu.default if nn.Module.__call__ is not MODULE_CALL else None) as mode:
            simple(model, optimizer, log, 1)
        assert mode.operator is None

    same_under(None, loop, lambda: models.tower(extra=lambda: [nn.BatchNorm1d(64), nn.Dropout(0.2)]))


def test_a_loop_in_another_thread():
    def loop(model, optimizer, log):
        thread = threading.Thread(target=simple, args=(model, optimizer, log))
        thread.start()
        thread.join()

    assert "activation_checkpointing" in same_under(REDO, loop).strategies()


def test_it_stays_attached_as_long_as_the_optimizer_lives():
    model = models.tower()
    optimizer = plain.sgd(model)
    leanstep.attach(model, optimizer, budget="10KiB")
    gc.collect()
    with pytest.raises(leanstep.DoesNotFitError):
        simple(model, optimizer, [])
    del optimizer
    gc.collect()
    simple(model, plain.sgd(model), [])
    assert nn.Module.__call__ is MODULE_CALL


def test_attachments_close_in_any_order():
    pairs = [(model, plain.sgd(model)) for model in (models.tower(), models.tower())]
    first, second = (leanstep.attach(*pair, plan=REDO) for pair in pairs)
    first.close()
    simple(*pairs[1], [], 1)
    assert second.report().fits
    second.close()
    assert nn.Module.__call__ is MODULE_CALL
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plan": {"gradient_accumulation": {"micro_batch_size": 2}}}, "runs the batch itself"),
        ({"optimizer": []}, "list of optimizers is empty"),
        ({"optimizer": ["adam"]}, "holds a str"),
        ({"model": "net"}, "Pass a torch.nn.Module"),
        ({"budget": "much"}, "much"),
    ],
)
def test_bad_arguments(change, message):
    model = models.tower()
    with pytest.raises(leanstep.UsageError, match=message):
        leanstep.attach(**{"model": model, "optimizer": plain.sgd(model)} | change)
