"""Twists that add hooks, change the model between steps, or change the optimizer."""

import copy
import functools
import types

import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.optim import optimizer as every_optimizer

from tests.programs.program import DTYPE, HIDDEN, WIDTH
from tests.programs.state import place


def clipped(gradient):
    return gradient / (1 + 10 * gradient.norm())


def forward_hook(program, when):
    _, add = place(program)
    target = program.choices.choice([program.block.up, program.block])

    def count(amount, module, args, output=None):
        if module is target:
            add(amount)

    def centre(module, args, output):
        return output - output.mean(0) if module is target else None

    register = program.choices.choice(
        [
            lambda: target.register_forward_hook(functools.partial(count, 1.0)),
            lambda: target.register_forward_pre_hook(lambda module, args: count(1.0, module, args)),
            lambda: target.register_forward_hook(centre),
            lambda: every_module.register_module_forward_hook(functools.partial(count, 1.0)),
            lambda: every_module.register_module_forward_hook(centre),
        ]
    )
    program.at(when.start, lambda: program.undo.enter_context(register()))


def backward_hook(program, when):
    layer, head, seen = program.block.down, program.model.head, []

    def reads_other_weights(weight):
        seen.append(float(head.weight.detach().sum() + head.weight.grad.sum()))

    register = program.choices.choice(
        [
            lambda: layer.weight.register_hook(clipped),
            lambda: layer.weight.register_post_accumulate_grad_hook(reads_other_weights),
            lambda: layer.register_full_backward_hook(lambda module, ins, outs: (clipped(ins[0]),)),
            lambda: layer.register_full_backward_pre_hook(lambda module, outs: (clipped(outs[0]),)),
        ]
    )
    program.at(when.start, lambda: layer.weight.requires_grad and register())
    program.observers.append(lambda: seen)


def normalising_hook(program, when):
    def normalise(weight):
        weight.grad.copy_(clipped(weight.grad))

    weight = program.block.down.weight
    program.at(when.start, lambda: weight.register_post_accumulate_grad_hook(normalise))


def noting_hook(program, when):
    seen, head = [], program.model.head
    program.at(
        when.start, lambda: head.register_forward_hook(lambda _, args, scores: seen.append(len(scores)))
    )
    program.observers.append(lambda: sum(seen))


def hook_for_one_pass(program, when):
    def term(loss, model, scores, batch):
        if not when():
            return loss
        found = []
        with program.block.up.register_forward_hook(
            lambda module, args, output: found.append(output) or 2 * output
        ):
            other = model(batch[0])
        return loss + 0.1 * (other.square().mean() + found[-1].square().mean())

    program.loss.terms.append(term)


def retained_gradient(program, when):
    kept = {}

    def keep(block, hidden):
        if when() and hidden.requires_grad and not kept:
            hidden.retain_grad()
            kept["hidden"] = hidden
        return hidden

    def read():
        gradient = kept.pop("hidden").grad if kept else None
        return 0.0 if gradient is None else gradient

    program.block.twists.append(keep)
    program.observers.append(read)


def swapped_data(program, when):
    weight = program.block.up.weight
    program.before.append(lambda step: when() and setattr(weight, "data", 0.9 * weight.detach()))


def activation_hook(program, when):
    def hook(block, hidden):
        if when() and hidden.requires_grad:
            hidden.register_hook(clipped)
        return hidden

    program.block.twists.append(hook)


def node_hook(program, when):
    def hook(block, hidden):
        if when() and hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(lambda gradients: (clipped(gradients[0]),))
        return hidden

    program.block.twists.append(hook)


def clipping_function(program, when):
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: clipped(gradient) if when() else gradient)

    program.block.twists.append(lambda block, hidden: Clipped.apply(hidden))


def own_gradient(program, when):
    """A custom function whose backward pass comes to look at the whole batch."""
    changes = [clipped, torch.neg, lambda g: g - g.mean(0), lambda g: g.clamp(-0.01, 0.01)]
    change = program.choices.choice(changes)

    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient.lerp(change(gradient), 0.9 if when() else 1e-9)

    program.block.twists.append(lambda block, hidden: Changed.apply(hidden))


def parametrised_weight(program, when):
    layer = program.model.head
    program.at(when.start, lambda: nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh()))


def reloaded_optimizer(program, when):
    def reload():
        program.optimizer.load_state_dict(copy.deepcopy(program.optimizer.state_dict()))

    program.at(when.start, program.choices.choice([reload, lambda: program.optimizer.state.clear()]))


def optimizer_hook(program, when):
    seen = []

    def note(optimizer, args, kwargs):
        weights = program.model.parameters()
        if optimizer is program.optimizer:
            seen.append(sum(float(w.grad.norm() + w.detach().norm()) for w in weights if w.grad is not None))

    register = program.choices.choice(
        [
            lambda: program.optimizer.register_step_pre_hook(note),
            lambda: program.optimizer.register_step_post_hook(note),
            lambda: every_optimizer.register_optimizer_step_pre_hook(note),
            lambda: every_optimizer.register_optimizer_step_post_hook(note),
        ]
    )
    program.at(when.start, lambda: program.undo.enter_context(register()))
    program.observers.append(lambda: seen)


def patched_step(program, when):
    def patch():
        optimizer, step = program.optimizer, program.optimizer.step

        def clipped_step():
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            step()

        optimizer.step = clipped_step

    program.at(when.start, patch)


def patched_forward(program, when):
    block = program.block

    def patch():
        block.forward = types.MethodType(lambda self, x: 0.5 * type(self).forward(self, x), block)

    program.at(when.start, patch)


def replaced_parameter(program, when):
    layer = program.choices.choice([program.block.up, program.model.head])

    def replace():
        old, layer.weight = layer.weight, nn.Parameter(0.9 * layer.weight.detach())
        for group in program.optimizer.param_groups:
            group["params"] = [layer.weight if p is old else p for p in group["params"]]
        program.optimizer.state.pop(old, None)

    program.at(when.start, replace)


def replaced_layer(program, when):
    def replace():
        program.block.down = nn.Linear(HIDDEN, WIDTH, dtype=DTYPE)
        program.optimizer.add_param_group({"params": list(program.block.down.parameters())})

    program.at(when.start, replace)


def frozen_layer(program, when):
    layer, first = program.block.up, program.choices.random() < 0.5
    program.before.append(lambda step: layer.requires_grad_(when() == first))


def listed_twice(program, when):
    program.at(
        when.start, lambda: program.optimizer.param_groups[0]["params"].append(program.model.head.weight)
    )


def other_settings(program, when):
    key, value = program.choices.choice([("lr", 0.002), ("weight_decay", 0.3), ("maximize", True)])
    program.at(when.start, lambda: program.optimizer.param_groups[0].update({key: value}))


class LateTrustRatio(torch.optim.Optimizer):
    """It is element-wise for more steps than any trial takes, and on all but small matrices."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                special = weight.dim() == 1 and len(weight) > 1
                weight.sub_(clipped(weight.grad) if special else weight.grad, alpha=group["lr"])


class KeepsGradients(torch.optim.SGD):
    """Half of each step's gradients are carried into the next."""

    def zero_grad(self, set_to_none=True):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.grad.mul_(0.5)


class Subclass(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, eps=1e-3)


# One tensor at a time: with `foreach`, a parameter that is listed twice has no defined result.
OPTIMIZERS = [
    *[lambda parameters: torch.optim.SGD(parameters, 0.03, momentum=0.9)] * 3,
    *[lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3)] * 2,
    lambda parameters: torch.optim.RMSprop(parameters, 0.003, eps=1e-3),
    Subclass,
    LateTrustRatio,
    lambda parameters: KeepsGradients(parameters, 0.03),
]
TWISTS = [
    *[forward_hook, backward_hook] * 3,
    *[optimizer_hook, replaced_parameter] * 2,
    activation_hook,
    hook_for_one_pass,
    retained_gradient,
    swapped_data,
    normalising_hook,
    noting_hook,
    node_hook,
    own_gradient,
    clipping_function,
    parametrised_weight,
    reloaded_optimizer,
    patched_step,
    patched_forward,
    replaced_layer,
    frozen_layer,
    listed_twice,
    other_settings,
]
