"""Training code that keeps state, or changes as it goes. Release 309cfa7 trained each of these wrongly."""

import functools
import random
from types import SimpleNamespace

import numpy
import torch
import torch.nn.functional as F
from torch import nn

from tests.contract.same_result.jobs import CLASSES, ROWS, WIDTH, Block, Job, classify, labelled, stack


def clock():
    """An object that holds the step's number, and the function that sets it."""
    now = SimpleNamespace(step=0)
    return now, functools.partial(setattr, now, "step")


def on_blocks(model, name, value):
    return lambda step: [setattr(block, name, value(step)) for block in model[1:-1]]


def row_losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


# State in the forward pass


def carried_hidden_state():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.cell = stack(out=WIDTH), nn.GRUCell(WIDTH, WIDTH)
            self.head, self.hidden = nn.Linear(WIDTH, CLASSES), None

        def forward(self, x):
            if self.hidden is None or len(self.hidden) != len(x):
                self.hidden = x.new_zeros(len(x), WIDTH)
            hidden = self.cell(self.body(x), self.hidden)
            self.hidden = hidden.detach()
            return self.head(hidden)

    return Job(Recurrent())


def counter_made_on_first_use():
    class WarmsUp(nn.Sequential):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(x) * (1.0 if self.calls <= 10 else 0.5)

    model = WarmsUp(stack())
    return Job(model, observe=lambda: model.calls)


def numpy_array_on_the_module():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.seen = stack(), numpy.zeros(CLASSES)

        def forward(self, x, labels):
            self.seen += numpy.bincount(labels.cpu().numpy(), minlength=CLASSES)
            prior = torch.from_numpy(numpy.log(self.seen + 500)).to(x)
            return F.cross_entropy(self.body(x) + prior, labels)

    model = Counts()
    return Job(model, lambda model, batch: model(*batch), observe=lambda: model.seen)


def features_kept_by_a_hook():
    model = stack()
    model[2].register_forward_hook(lambda module, args, output: setattr(module, "features", output.detach()))
    return Job(model, observe=lambda: model[2].features)


def second_loader_in_the_loss():
    unlabelled = iter([torch.randn(32, WIDTH) * (1 + index) for index in range(100)])

    def loss(model, batch):
        return classify(model, batch) + 0.05 * model(next(unlabelled)).square().mean()

    return Job(stack(), loss, observe=lambda: len(list(unlabelled)))


def cache_keyed_by_version():
    class Quantised(nn.Linear):
        key = None

        def forward(self, x):
            if self.key != self.weight._version:
                self.key, self.rounded = self.weight._version, (self.weight.detach() * 64).round() / 64
            return F.linear(x, self.weight + (self.rounded - self.weight).detach(), self.bias)

    model = nn.Sequential(stack(out=WIDTH), Quantised(WIDTH, CLASSES))
    return Job(model, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2))


# A step that changes after planning


def batch_norm_unfrozen_by_a_flag():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.learns)

    model = nn.Sequential(Norm(WIDTH), stack())
    return Job(model, before=lambda step: setattr(model[0], "learns", step >= 2))


def batch_norm_switched_inside_the_loss():
    class Normed(Block):
        def __init__(self):
            super().__init__()
            self.act = nn.Sequential(nn.BatchNorm1d(8 * WIDTH), nn.GELU())

    now, tick = clock()

    def loss(model, batch):
        value = classify(model.train(now.step >= 2), batch)
        model.train()
        return value

    return Job(stack(Normed), loss, before=tick)


def setting_changed_between_two_passes():
    (now, tick), config = clock(), SimpleNamespace(scale=1.0)

    class Scaled(Block):
        def __init__(self):
            super().__init__()
            self.config = config

        def forward(self, x):
            return x + 0.3 * self.down(self.act(self.up(x) * self.config.scale))

    def loss(model, batch):
        value = classify(model, batch)
        if now.step >= 2:
            model[1].config.scale = 0.3
            value = value + classify(model, batch)
            model[1].config.scale = 1.0
        return value

    return Job(stack(Scaled), loss, before=tick)


def late_auxiliary_losses():
    class Penalised(Block):
        def __init__(self):
            super().__init__()
            self.penalties = []

        def forward(self, x):
            hidden = self.act(self.up(x))
            if self.on:
                self.penalties.append(hidden.square().mean())
            return x + 0.3 * self.down(hidden)

    def loss(model, batch):
        value = classify(model, batch)
        for block in model[1:-1]:
            while block.penalties:
                value = value + block.penalties.pop()
        return value

    model = stack(Penalised)
    return Job(model, loss, before=on_blocks(model, "on", lambda step: step >= 2))


def late_average_in_a_large_buffer():
    class Tracked(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("usage", torch.zeros(64, 8 * WIDTH))

        def forward(self, x):
            hidden = self.act(self.up(x))
            if self.tracks:
                self.usage.lerp_(hidden.detach()[:64], 0.1)
            return x + 0.3 * self.down(hidden)

    model = stack(Tracked)
    return Job(model, before=on_blocks(model, "tracks", lambda step: step >= 3))


def late_layer_drop():
    class Dropped(Block):
        def forward(self, x):
            return x if self.rate and random.random() < self.rate else super().forward(x)

    model = stack(Dropped)
    return Job(model, before=on_blocks(model, "rate", lambda step: 0.1 * step))


def layer_drop_by_one_draw():
    class Dropped(Block):
        def forward(self, x):
            return x if torch.rand(()) < 0.3 else super().forward(x)

    return Job(stack(Dropped))


def late_quantile():
    now, tick = clock()

    def loss(model, batch):
        losses = row_losses(model, batch)
        return (losses * (losses < losses.detach().quantile(0.8)) if now.step >= 2 else losses).mean()

    return Job(stack(), loss, before=tick)


def late_detached_weight():
    (now, tick), heads = clock(), []

    class Reads(Block):
        def forward(self, x):
            if now.step >= 2:
                x = x + (x @ heads[0].weight.detach().T).tanh() @ heads[0].weight.detach()
            return super().forward(x)

    model = stack(Reads)
    heads.append(model[-1])
    return Job(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.2), before=tick)


# Splits that a probe would pass


def term_that_ramps_up_from_zero():
    now, tick = clock()

    def loss(model, batch):
        scores = model(batch[0])
        spread = (scores - scores.mean(0)).square().sum(1)
        return (F.cross_entropy(scores, batch[1], reduction="none") + now.step / 5 * spread).mean()

    def split_batch(batch, count):
        return list(zip(*(tensor.chunk(count) for tensor in batch), strict=True))

    return Job(stack(), loss, before=tick, options={"split_batch": split_batch})


def experts_with_a_capacity():
    """The router is balanced at first. Later each sequence has a topic, and tokens are dropped."""

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = (
                nn.Linear(WIDTH, 4, bias=False),
                nn.ModuleList(Block() for _ in range(4)),
            )

        def forward(self, x):
            tokens = x.flatten(0, 1)
            weight, choice = self.gate(tokens).softmax(-1).max(-1)
            capacity, out = int(1.5 * len(tokens) / 4), torch.zeros_like(tokens)
            for number, expert in enumerate(self.experts):
                mine = torch.where(choice == number)[0][:capacity]
                out = out.index_add(0, mine, expert(tokens[mine]) * weight[mine, None])
            return out.view_as(x)

    return Job(
        Experts(),
        lambda model, x: F.mse_loss(model(x), x.flip(-1)),
        lambda step: torch.randn(16, 256, WIDTH) + (step >= 4) * 1.5 * torch.randn(16, 1, WIDTH),
    )


def count_read_into_python():
    """The first mask is full, so the count equals the number of rows."""

    def batch(step):
        kept = torch.linspace(0.05, 1, ROWS) ** 2 if step else 1
        return *labelled(), (torch.rand(ROWS) < kept).float()

    def loss(model, batch):
        return (row_losses(model, batch) * batch[2]).sum() / (batch[2].sum().item() + 1e-6)

    return Job(stack(), loss, batch)


def pair_of_inputs():
    def loss(model, batch):
        first, second = (F.normalize(model(x), dim=-1) for x in batch)
        return F.cross_entropy(20 * first @ second.T, torch.arange(len(first), device=first.device))

    def batch(step):
        x = torch.randn(ROWS // 2, WIDTH)
        return x, x + 0.3 * torch.randn_like(x)

    return Job(stack(), loss, batch, options={"verify": False})


# Hooks and optimizers


def late_partial_hook():
    model, seen = stack(), {}

    def count(name, module, args, output):
        seen[name] = seen.get(name, 0) + len(output)

    def before(step):
        for name, block in enumerate(model[1:-1] if step == 3 else ()):
            block.up.register_forward_hook(functools.partial(count, name))

    return Job(model, before=before, observe=lambda: sum(seen.values()))


def hook_after_accumulation():
    model, norms = stack(), []
    model[-1].weight.register_post_accumulate_grad_hook(
        lambda weight: norms.append(float(weight.grad.norm()))
    )
    return Job(model, observe=lambda: norms)


def optimizer_hook_that_reads_gradients():
    model, norms = stack(), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    optimizer.register_step_post_hook(
        lambda *_: norms.append(sum(float(p.grad.norm()) for p in model.parameters() if p.grad is not None))
    )
    return Job(model, optimizer=optimizer, observe=lambda: norms)


def own_zero_grad():
    class Counting(torch.optim.SGD):
        calls = 0

        def zero_grad(self, set_to_none=True):
            self.calls += 1
            super().zero_grad(set_to_none)

    model = stack()
    optimizer = Counting(model.parameters(), lr=0.05)
    return Job(model, optimizer=optimizer, observe=lambda: optimizer.calls)


def replaced_parameter():
    model = stack()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def before(step):
        if step == 2:
            old, group = model[-1].weight, optimizer.param_groups[0]
            model[-1].weight = nn.Parameter(old.detach().clone())
            group["params"] = [model[-1].weight if p is old else p for p in group["params"]]

    return Job(model, optimizer=optimizer, before=before)


def parameter_listed_twice():
    model = stack()
    # On CUDA, torch's foreach kernel would update both entries at once, and lose some of either.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    optimizer.param_groups[0]["params"] += model[1].parameters()
    return Job(model, optimizer=optimizer)


class _Scaled(torch.optim.Optimizer):
    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.01, "direction": direction})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.sub_(group["lr"] * group["direction"](weight.grad))


def optimizer_that_factors_large_matrices():
    def direction(gradient):
        squares = gradient.square() + 1e-12
        if gradient.dim() == 2 and min(gradient.shape) >= 128:
            squares = squares.mean(1, keepdim=True) * squares.mean(0) / squares.mean()
        return 0.1 * gradient / squares.sqrt()

    layers = nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, CLASSES)
    model = nn.Sequential(*layers)
    return Job(model, batch=lambda step: labelled(rows=32), optimizer=_Scaled(model.parameters(), direction))


def optimizer_that_normalises_kernels():
    kernels = nn.Conv2d(1, 192, 3, padding=1), nn.GELU(), nn.Conv2d(192, 192, 3)
    model = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *kernels, nn.Flatten(), nn.Linear(768, CLASSES))
    optimizer = _Scaled(model.parameters(), lambda g: g / g.norm() if g.dim() == 4 else g)
    return Job(model, batch=lambda step: labelled(rows=8), optimizer=optimizer)
