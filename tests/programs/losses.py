"""Twists on the loss, the masks and the modes."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs.program import DTYPE, HIDDEN, WIDTH

REDUCTIONS = [
    lambda losses, mask: losses.mean(),
    lambda losses, mask: 0.1 * losses.sum(),
    lambda losses, mask: losses.sum() / len(losses),
    lambda losses, mask: losses.sum() / len(losses) ** 0.5,
    lambda losses, mask: losses.sum() / (len(losses) + 1),
    lambda losses, mask: losses.mean().sqrt(),
    lambda losses, mask: losses.logsumexp(0),
    lambda losses, mask: losses.median(),
    lambda losses, mask: (losses * mask).mean(),
    lambda losses, mask: (losses * mask).sum() / mask.sum(),
    lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1),
    lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=5),
    lambda losses, mask: (losses * mask).sum() / (mask.sum() + 1),
    lambda losses, mask: (losses * mask).sum() / mask.sum().item(),
    lambda losses, mask: (losses * mask).sum() / (mask.sum().item() + 1e-3),
    lambda losses, mask: (losses * mask).sum() / max(int(mask.sum()), 5),
    lambda losses, mask: (losses * mask).sum() / min(float(mask.sum()) + 1, 7),
    lambda losses, mask: (losses * mask).sum() / (1 + len(mask[mask > 0])),
    lambda losses, mask: losses.sum() / len(mask.nonzero()),
    lambda losses, mask: losses.sum() / sum(mask.tolist()),
    lambda losses, mask: (losses * mask / mask.sum()).sum(),
    lambda losses, mask: losses[mask > 0].mean(),
    lambda losses, mask: losses[mask > 0][: len(losses) // 2 + 1].mean(),
    lambda losses, mask: losses.mean() + (losses * mask).sum() / mask.sum().clamp(min=1),
    lambda losses, mask: losses.mean() if mask.sum() > 8 else 2 * losses.mean(),
    lambda losses, mask: losses.mean() if mask.all() else (losses * losses.detach().softmax(0)).sum(),
    lambda losses, mask: losses.mean() * (1 if losses.mean() > 1.3 else 2),
    lambda losses, mask: losses.mean() / (1 + losses.mean().item()),
]
# Each takes the rows' losses, their scores, and a weight that may be zero.
COUPLINGS = [
    lambda losses, scores, w: losses + w * (scores - scores.mean(0)).square().sum(1),
    lambda losses, scores, w: losses + w * (scores @ scores.T).logsumexp(1),
    lambda losses, scores, w: losses + w * (scores - scores.roll(1, 0)).square().sum(1),
    lambda losses, scores, w: losses + w * (scores - torch.cat([scores[1:], scores[:1]])).square().sum(1),
    lambda losses, scores, w: losses + w * scores[(torch.arange(len(scores)) + 1) % len(scores), 0] * losses,
    lambda losses, scores, w: losses * (1 + w * torch.arange(len(losses))),
    lambda losses, scores, w: losses * (1 + w * torch.tensor(range(len(losses)))),
    lambda losses, scores, w: losses * (1 + w * torch.eye(len(losses), 4).sum(1)),
    lambda losses, scores, w: losses * (1 + w * len(losses)),
    lambda losses, scores, w: losses * (1 + w * losses.argsort()),
    lambda losses, scores, w: losses * (1 + w * losses.detach().sort().values),
    lambda losses, scores, w: losses * (1 + w * losses.detach().cumsum(0)),
    lambda losses, scores, w: losses * (1 + w * losses.max().item()),
    lambda losses, scores, w: losses * (1 + w * float(scores[0, 0])),
    lambda losses, scores, w: losses * (1 + w * torch.linalg.qr(scores.detach()).Q.square().sum(1)),
    lambda losses, scores, w: losses * (1 - w * (losses > losses.detach().quantile(0.7)).double()),
    lambda losses, scores, w: losses + w * scores.square().sum(1),
]


def thinning_mask(program, when):
    def thin(step, x, labels, mask):
        if when.at(step):
            mask = (torch.rand(len(mask)) < torch.linspace(0, 1, len(mask))).to(DTYPE)
            mask[-1] = 1
        return x, labels, mask

    program.on_batch.append(thin)


def masked_loss(program, when):
    program.loss.reduce = program.choices.choice(REDUCTIONS)
    thinning_mask(program, when)


def other_reduction(program, when):
    first, second = program.choices.choice(REDUCTIONS[:3]), program.choices.choice(REDUCTIONS)
    program.loss.reduce = lambda losses, mask: (second if when() else first)(losses, mask)
    thinning_mask(program, when)


def other_argument(program, when):
    def reduction(loss, model, scores, batch):
        return F.cross_entropy(scores, batch[1], reduction="sum" if when() else "mean")

    def axis(loss, model, scores, batch):
        return loss + scores.softmax(0 if when() else 1).square().mean()

    def share(loss, model, scores, batch):
        return loss + scores[: int((0.6 if when() else 1) * len(scores)) or 1].square().mean()

    def ignored(loss, model, scores, batch):
        return F.cross_entropy(scores, batch[1], ignore_index=0 if when() else -100).nan_to_num()

    def floor(loss, model, scores, batch):
        return scores.square().sum() / batch[2].sum().clamp(min=8 if when() else 2)

    program.loss.terms.append(program.choices.choice([reduction, axis, share, ignored, floor]))


def other_operand(program, when):
    def term(loss, model, scores, batch):
        own, shared = scores.mean(1, keepdim=True), scores.mean(0, keepdim=True)
        return loss + (scores - (shared if when() else own)).square().mean()

    program.loss.terms.append(term)


def late_coupling(program, when):
    couple = program.choices.choice(COUPLINGS)
    program.loss.on_rows.append(
        lambda losses, scores, mask: couple(losses, scores, 0.3) if when() else losses
    )


def ramped_coupling(program, when):
    couple, low = program.choices.choice(COUPLINGS), program.choices.choice([0.0, 1e-9])
    if program.choices.random() < 0.3:
        weight = torch.tensor(low, dtype=DTYPE)
        program.before.append(lambda step: weight.fill_(0.3 if when() else low))
        program.loss.on_rows.append(lambda losses, scores, mask: couple(losses, scores, weight))
    else:
        program.loss.on_rows.append(
            lambda losses, scores, mask: couple(losses, scores, 0.3 if when() else low)
        )


def capacity(program, when):
    """Rows go to one of two experts, which takes only so many. Later batches favour one expert."""

    def route(block, hidden):
        chosen = torch.where(hidden[:, 0] > 1.5)[0][: len(hidden) // 2 + 1]
        return hidden.index_add(0, chosen, hidden[chosen].sin())

    program.block.twists.append(route)
    direction = program.block.up.weight[0].detach().clone()
    program.on_batch.append(lambda step, x, *rest: (x + 6 * direction * when.at(step), *rest))


def batch_norm(program, when):
    norm = program.block.norm = nn.BatchNorm1d(HIDDEN, dtype=DTYPE).eval()
    call = program.loss.call

    def by_flag(block, hidden):
        return F.batch_norm(hidden, norm.running_mean, norm.running_var, norm.weight, norm.bias, when())

    def inside_the_loss(model, x):
        norm.train(when())
        scores = call(model, x)
        norm.eval()
        return scores

    way = program.choices.randrange(3)
    program.block.twists.append(by_flag if way == 0 else lambda block, hidden: block.norm(hidden))
    if way == 1:
        program.loss.call = inside_the_loss
    elif way == 2:
        program.before.append(lambda step: norm.train(when()))


def teacher(program, when):
    other = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 4)).to(DTYPE).requires_grad_(False)
    program.before.append(lambda step: other.train(when()))
    program.loss.terms.append(lambda loss, model, scores, batch: loss + F.mse_loss(scores, other(batch[0])))
    program.observers.append(lambda: other[0].running_mean)


def dropout(program, when):
    program.block.twists.append(lambda block, hidden: F.dropout(hidden, 0.3 if when() else 0.0))


def detached_weight(program, when):
    head, saves = program.model.head, program.choices.random() < 0.5

    def read(block, hidden):
        if not when():
            return hidden
        weight = head.weight.detach().flatten()
        return hidden * (1 + weight) if saves else hidden + weight

    program.block.twists.append(read)


def frozen_for_one_pass(program, when):
    layer = program.block.up

    def again(loss, model, scores, batch):
        if not when():
            return loss
        trained = layer.weight.requires_grad
        layer.weight.requires_grad_(False)
        other = model(-batch[0]).square().mean()
        layer.weight.requires_grad_(trained)
        return loss + 0.1 * other

    program.loss.terms.append(again)


def other_weights_for_one_pass(program, when):
    def again(loss, model, scores, batch):
        if not when():
            return loss
        halved = {name: weight / 2 for name, weight in model.named_parameters()}
        return loss + 0.1 * torch.func.functional_call(model, halved, batch[0]).square().mean()

    program.loss.terms.append(again)


def gradient_penalty(program, when):
    def penalty(loss, model, scores, batch):
        if not when():
            return loss
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return loss + 0.1 * slope.square().mean()

    program.loss.terms.append(penalty)


def own_backward(program, when):
    def early(loss, model, scores, batch):
        if when():
            (0.1 * model(-batch[0]).square().mean()).backward()
        return loss

    program.loss.terms.append(early)


def batch_changed_in_place(program, when):
    call = program.loss.call
    program.loss.call = lambda model, x: call(model, x.mul_(0.5) if when() else x)


def shorter_batch(program, when):
    rows = program.choices.randrange(5, program.rows)
    program.on_batch.append(lambda step, *batch: tuple(t[-rows:] for t in batch) if when.at(step) else batch)


def branch_on_the_size(program, when):
    least = program.choices.choice([7, program.rows])
    program.block.twists.append(lambda block, h: h.sin() if when() and len(h) >= least else h)


def mode_around_the_model(program, when):
    class Halves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 0.5 * result if func is F.linear else result

    call = program.loss.call

    def inside(model, x):
        with Halves() if when() else nullcontext():
            return call(model, x)

    program.loss.call = inside


def seeded_noise(program, when):
    def add_noise(block, hidden):
        if not when():
            return hidden
        return hidden + torch.randn(hidden.shape, generator=torch.Generator().manual_seed(1))

    program.block.twists.append(add_noise)


def own_checkpoint(program, when):
    call, reentrant = program.loss.call, program.choices.random() < 0.5

    def checkpointed(model, x):
        if not when():
            return call(model, x)
        return checkpoint(call, model, x.clone().requires_grad_(), use_reentrant=reentrant)

    program.loss.call = checkpointed


def gradient_of_the_input(program, when):
    inputs = []

    def leaf(step, x, *rest):
        inputs.append(x.clone().requires_grad_(when.at(step)))
        return inputs[-1], *rest

    program.on_batch.append(leaf)
    program.observers.append(lambda: sum(x.grad.sin().sum() for x in inputs if x.grad is not None))


TWISTS = [
    seeded_noise,
    own_checkpoint,
    gradient_of_the_input,
    other_operand,
    branch_on_the_size,
    mode_around_the_model,
    *[masked_loss, late_coupling, ramped_coupling] * 4,
    *[other_reduction, other_argument] * 3,
    *[batch_norm, detached_weight, shorter_batch] * 2,
    capacity,
    teacher,
    dropout,
    frozen_for_one_pass,
    other_weights_for_one_pass,
    gradient_penalty,
    own_backward,
    batch_changed_in_place,
]
