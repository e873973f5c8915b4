"""Twists that keep state: every place that a number can be kept in, and what a pass may do with it."""

import array
import contextvars
import functools
import io
import itertools
import queue
import random
import threading
import types
from collections import OrderedDict, deque

import numpy
import torch
from torch import nn

from tests.programs.program import CLASSES, DTYPE, HIDDEN, WIDTH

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


def in_array(values):
    def add(amount):
        values[0] += amount

    return (lambda: float(values[0])), add


def in_context(block):
    variable = contextvars.ContextVar("total", default=0.0)
    return variable.get, lambda amount: variable.set(variable.get() + amount)


def in_default(block):
    def add(amount, values=[0.0]):  # noqa: B006
        values[0] += amount
        return values[0]

    return functools.partial(add, 0.0), add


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
    lambda block: in_array(numpy.zeros(3)),
    lambda block: in_array(numpy.zeros(50_000)),
    lambda block: in_array(array.array("d", [0])),
    lambda block: in_array(dict.fromkeys(range(5000), 0.0)),
    lambda block: in_attribute(threading.local()),
    lambda block: in_attribute(block.up.bias),
    lambda block: in_attribute(torch.optim.SGD(block.parameters())),
    in_context,
    in_default,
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


def in_a_block(program, change):
    program.block.twists.append(lambda block, hidden: change(hidden))


def anywhere(program, change):
    """Apply `change` to a block's hidden values, or to the rows' losses."""
    if program.choices.random() < 0.7:
        in_a_block(program, change)
    else:
        program.loss.on_rows.append(lambda losses, scores, mask: change(losses))


def counter_in_a_block(program, when):
    counter(program, when, in_a_block)


def counter(program, when, apply=anywhere):
    read, add = place(program)

    def count(values):
        if when():
            add(1.0)
        return values * (1 + 0.1 * read())

    apply(program, count)


def silent_counter(program, when):
    _, add = place(program)

    def count(values):
        if when():
            add(1.0)
        return values

    anywhere(program, count)


def large_buffer_between_passes(program, when):
    switch_between_passes(program, when, lambda program: in_buffer(program.block, 3000, through_data=True))


def switch_between_passes(program, when, place=place):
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


def generator_of_batches(program, when):
    second_loader(program, when, [lambda items: (2 * item for item in items)])


def second_loader(program, when, kinds=(iter, itertools.cycle, lambda items: map(abs, items))):
    batches = [torch.randn(3, WIDTH, dtype=DTYPE) * (1 + index / 4) for index in range(40)]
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


def memoised_table(program, when):
    @functools.cache
    def table(width):
        return torch.linspace(0, 1, 1 << 15, dtype=DTYPE).repeat(width, 1).cumsum(0)

    program.block.twists.append(lambda block, h: h + table(h.size(1))[:, -1] / HIDDEN if when() else h)


def memoised_draw(program, when):
    scale = functools.lru_cache(lambda width: 0.5 + torch.rand(width, dtype=DTYPE))
    program.block.twists.append(lambda block, h: h * scale(h.size(1)) if when() else h)


def sobol_sequence():
    engine = torch.quasirandom.SobolEngine(1)
    return lambda: engine.draw()[0]


def filled_queue():
    waiting = queue.Queue()
    for number in range(300):
        waiting.put(number % 7)
    return lambda: waiting.get_nowait()


def lines_of_text():
    text = io.StringIO("1\n2\n3\n" * 99)
    return lambda: int(text.readline())


def learning_rates():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    optimizer.step()

    def advance():
        schedule.step()
        return optimizer.param_groups[0]["lr"]

    return advance


SOURCES = [sobol_sequence, filled_queue, lines_of_text, learning_rates]


def source_of_numbers(program, when):
    """Objects of Python's and torch's own, which give another number each time."""
    draw = program.choices.choice(SOURCES)()
    anywhere(program, lambda values: values * (1 + 0.1 * draw()) if when() else values)


def loader_that_starts_again(program, when):
    loader = torch.utils.data.DataLoader(torch.randn(6, WIDTH, dtype=DTYPE), 3, shuffle=True)
    batches = iter(())

    def term(loss, model, scores, batch):
        nonlocal batches
        if not when():
            return loss
        if (x := next(batches, None)) is None:
            x = next(batches := iter(loader))
        return loss + 0.1 * model(x).square().mean()

    program.loss.terms.append(term)


def critic_trained_in_the_loss(program, when):
    critic = nn.Linear(CLASSES, 1, dtype=DTYPE)
    optimizer = torch.optim.Adam(critic.parameters(), 0.05)

    def term(loss, model, scores, batch):
        if when():
            optimizer.zero_grad()
            (critic(scores.detach()) - 1).square().mean().backward()
            optimizer.step()
        return loss + 0.1 * (scores @ critic.weight.detach().clone().T).square().mean()

    program.loss.terms.append(term)
    program.observers.append(lambda: critic.weight)


def teacher_averaged_in_the_loss(program, when):
    teacher = torch.optim.swa_utils.AveragedModel(program.model.head).requires_grad_(False)

    def term(loss, model, scores, batch):
        if when():
            teacher.update_parameters(model.head)
        return loss + 0.1 * (scores - teacher(batch[0])).square().mean()

    program.loss.terms.append(term)
    program.observers.append(lambda: teacher.n_averaged)


TWISTS = [
    *[source_of_numbers] * 2,
    memoised_table,
    memoised_draw,
    loader_that_starts_again,
    critic_trained_in_the_loss,
    teacher_averaged_in_the_loss,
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
    generator_of_batches,
    counting_iterator,
    weight_changed_by_the_pass,
]
