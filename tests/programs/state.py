"""Twists that keep state: every place that a number can be kept in, and what a pass may do with it."""

import functools
import itertools
import random
import types
from collections import OrderedDict, deque

import numpy
import torch
from torch import nn

from tests.programs.program import DTYPE, HIDDEN, WIDTH

total = 0.0


class Slotted:
    __slots__ = ("value",)


class Meter:
    def __init__(self):
        self.parts = {"train": types.SimpleNamespace(values=[0.0])}

    def add(self, amount):
        self.parts["train"].values[0] += amount

    def read(self):
        return self.parts["train"].values[0]


def in_attribute(owner):
    """It is made on first use."""

    def add(amount):
        owner.value = getattr(owner, "value", 0.0) + amount

    return (lambda: getattr(owner, "value", 0.0)), add


def in_closure(block):
    value = 0.0

    def add(amount):
        nonlocal value
        value += amount

    return (lambda: value), add


def in_global(block):
    def add(amount):
        global total
        total += amount

    add(-total)
    return (lambda: total), add


def in_container(values):
    return (lambda: sum(values)), values.append


def in_table(table):
    return (lambda: sum(table.values())), lambda amount: table.update({len(table): amount})


def in_array(block):
    block.array = numpy.zeros(3)
    return (lambda: float(block.array[0])), lambda amount: numpy.add(block.array, amount, out=block.array)


def in_meter(block):
    meter = Meter()
    return meter.read, functools.partial(meter.add)


def in_buffer(block, size, through_data):
    name = f"kept{len(block._buffers)}"
    block.register_buffer(name, torch.zeros(size, dtype=DTYPE))

    def add(amount):
        buffer = getattr(block, name)
        (buffer.data if through_data else buffer).add_(amount)

    return (lambda: getattr(block, name)[0].clone()), add


def in_tensor(block):
    tensor = torch.zeros((), dtype=DTYPE)
    return tensor.clone, tensor.add_


PLACES = [
    in_attribute,
    lambda block: in_attribute(type("Settings", (), {})),
    lambda block: in_attribute(Slotted()),
    lambda block: in_attribute(lambda: None),
    in_closure,
    in_global,
    lambda block: in_container([]),
    lambda block: in_container(deque(maxlen=3)),
    lambda block: in_table(OrderedDict()),
    in_array,
    in_meter,
    in_tensor,
    *(
        functools.partial(in_buffer, size=size, through_data=through_data)
        for size in (2, 3000)
        for through_data in (False, True)
    ),
]


def place(program):
    read, add = program.choices.choice(PLACES)(program.block)
    program.observers.append(read)
    return read, add


def anywhere(program, change):
    """Apply `change` to a block's hidden values, or to the rows' losses."""
    if program.choices.random() < 0.7:
        program.block.twists.append(lambda block, hidden: change(hidden))
    else:
        program.loss.on_rows.append(lambda losses, scores, mask: change(losses))


def counter(program, when):
    read, add = place(program)

    def count(values):
        if when():
            add(1.0)
        return values * (1 + 0.1 * read())

    anywhere(program, count)


def silent_counter(program, when):
    _, add = place(program)

    def count(values):
        if when():
            add(1.0)
        return values

    anywhere(program, count)


def switch_between_passes(program, when):
    read, add = place(program)
    program.block.twists.append(lambda block, hidden: hidden * (1 + 0.5 * read()))

    def twice(loss, model, scores, batch):
        if not when():
            return loss
        add(1.0)
        other = model(batch[0]).square().mean()
        add(-1.0)
        return loss + 0.1 * other

    program.loss.terms.append(twice)


def carried_state(program, when):
    program.block.carried = None

    def carry(block, hidden):
        if when():
            if block.carried is None or len(block.carried) != len(hidden):
                block.carried = torch.zeros_like(hidden)
            hidden = hidden + 0.5 * block.carried
            block.carried = hidden.detach()
        return hidden

    program.block.twists.append(carry)


def running_average(program, when):
    program.block.register_buffer("average", torch.zeros(HIDDEN, dtype=DTYPE))
    rebinds = program.choices.random() < 0.5

    def follow(block, hidden):
        if when() and rebinds:
            block.average = block.average.lerp(hidden.detach().mean(0), 0.3)
        elif when():
            block.average.lerp_(hidden.detach().mean(0), 0.3)
        return hidden - block.average.clone()

    program.block.twists.append(follow)


def kept_features(program, when):
    owner = program.block

    def keep(block, hidden):
        if when():
            block.features = hidden.detach()
        return hidden

    owner.twists.append(keep)
    program.observers.append(lambda: getattr(owner, "features", 0.0))


def first_batch_sets_the_scale(program, when):
    def scale(block, hidden):
        if when() and not hasattr(block, "scale"):
            block.scale = 1 / hidden.detach().std(0)
        return hidden * getattr(block, "scale", 1.0)

    program.block.twists.append(scale)


def cached_table(program, when):
    def add_table(block, hidden):
        if when() and not hasattr(block, "table"):
            block.table = torch.linspace(0, 1, HIDDEN, dtype=DTYPE)
        return hidden + getattr(block, "table", 0.0)

    program.block.twists.append(add_table)


def cache_by_version(program, when):
    def rounded(block, hidden):
        bias = block.up.bias
        if getattr(block, "key", None) != (id(bias), bias._version):
            block.key, block.rounded = (id(bias), bias._version), (4 * bias.detach()).sin()
        return hidden + block.rounded if when() else hidden

    program.block.twists.append(rounded)


def auxiliary_losses(program, when):
    found = []

    def collect(block, hidden):
        if when():
            found.append(hidden.square().mean())
        return hidden

    def add(loss, model, scores, batch):
        while found:
            loss = loss + 0.1 * found.pop()
        return loss

    program.block.twists.append(collect)
    program.loss.terms.append(add)


def second_loader(program, when):
    batches = [torch.randn(3, WIDTH, dtype=DTYPE) * (1 + index / 4) for index in range(40)]
    kinds = [iter, itertools.cycle, lambda items: (item for item in items), lambda items: map(abs, items)]
    loader = program.choices.choice(kinds)(batches)

    def term(loss, model, scores, batch):
        return loss + 0.1 * model(next(loader)).square().mean() if when() else loss

    program.loss.terms.append(term)


def counting_iterator(program, when):
    program.block.ticks = itertools.count(1)
    program.block.twists.append(lambda block, h: h * (1 + 0.1 * next(block.ticks)) if when() else h)


def shared_draw(program, when):
    own, other = random.Random(0), numpy.random.default_rng(0)
    draws = [random.random, numpy.random.rand, own.random, other.random, lambda: torch.rand(())]
    draw, as_branch = program.choices.choice(draws), program.choices.random() < 0.5

    def change(values):
        if not when():
            return values
        return (0.5 * values if draw() < 0.5 else values) if as_branch else values * (0.5 + draw())

    anywhere(program, change)


def weight_changed_by_the_pass(program, when):
    through_data = program.choices.random() < 0.5
    program.block.gain = nn.Parameter(torch.ones(HIDDEN, dtype=DTYPE), requires_grad=False)

    def shrink(block, hidden):
        if when():
            (block.gain.data if through_data else block.gain).mul_(0.9)
        return hidden * block.gain.clone()

    program.block.twists.append(shrink)


TWISTS = [
    *[counter] * 4,
    *[silent_counter, switch_between_passes, shared_draw] * 2,
    carried_state,
    running_average,
    kept_features,
    first_batch_sets_the_scale,
    cached_table,
    cache_by_version,
    auxiliary_losses,
    second_loader,
    counting_iterator,
    weight_changed_by_the_pass,
]
