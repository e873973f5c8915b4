"""Steps that people report as too large, each at a budget that an expert could meet by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanstep.units import MIB
from tests.plain import lean, plain, row


def language_model():
    return nn.Sequential(
        nn.Embedding(4000, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4000, bias=False)
    )


def preference_pair():
    def loss_fn(model, batch):
        ids = torch.cat([batch["good"], batch["bad"]])
        good, bad = model(ids)[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2)).chunk(2)
        return -F.logsigmoid(0.1 * (good - bad - batch["reference"])).mean()

    def make_batch(step):
        good, bad = torch.randint(4000, (2, 1, 512))
        return {"good": good, "bad": bad, "reference": torch.randn(1)}

    return language_model(), make_batch, loss_fn


def capped_logits():
    def loss_fn(model, ids):
        return F.cross_entropy((30 * torch.tanh(model(ids) / 30))[0, :-1], ids[0, 1:])

    return language_model(), lambda step: torch.randint(4000, (1, 1024)), loss_fn


def distillation():
    teacher = language_model()

    def loss_fn(model, ids):
        with torch.no_grad():
            wanted = (teacher(ids) / 2).softmax(-1)
        logits = model(ids)
        loss = F.kl_div((logits / 2).log_softmax(-1), wanted, reduction="sum") / ids.numel()
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
        return loss - 0.1 * entropy, (logits.detach().argmax(-1) == ids).float().mean()

    return language_model(), lambda step: torch.randint(4000, (1, 512)), loss_fn


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.score = nn.Linear(32, 32), nn.Linear(64, 1)

    def forward(self, x, edges):
        h, (i, j) = self.linear(x), edges
        weight = F.leaky_relu(self.score(torch.cat([h[i], h[j]], 1))).exp()
        total = weight.new_zeros(len(h), 33).index_add(0, i, torch.cat([h[j] * weight, weight], 1))
        return x + F.elu(total[:, :32] / (total[:, 32:] + 1e-9))


def graph_attention():
    def loss_fn(model, batch):
        x, edges, labels = batch
        return F.cross_entropy(model[1](model[0](x, edges), edges), labels)

    def make_batch(step):
        return torch.randn(600, 32), torch.randint(600, (2, 16000)), torch.randint(32, (600,))

    return nn.ModuleList([GraphAttention(), GraphAttention()]), make_batch, loss_fn


def contrastive_towers():
    def loss_fn(model, batch):
        queries, passages = (F.normalize(model(side).mean(1), dim=-1) for side in batch)
        return F.cross_entropy(20 * queries @ passages.T, torch.arange(len(queries), device=queries.device))

    layers = (nn.TransformerEncoderLayer(32, 2, 128, dropout=0, batch_first=True) for _ in range(3))
    model = nn.Sequential(nn.Embedding(500, 32), *layers)
    return model, lambda step: (torch.randint(500, (512, 16)), torch.randint(500, (512, 48))), loss_fn


def positives_against_negatives():
    def loss_fn(model, batch):
        z = F.normalize(model(batch[0]))
        similarity, same = 2 * z @ z.T, batch[1][:, None] == batch[1]
        a, p = torch.where(same & ~torch.eye(len(z), dtype=torch.bool, device=z.device))
        b, n = torch.where(~same)
        negatives = similarity[b, n].expand(len(a), -1).masked_fill(a[:, None] != b, -1e9)
        return ((negatives - similarity[a, p][:, None]).exp().sum(1) + 1).log().mean()

    return nn.Linear(32, 16), lambda step: (torch.randn(64, 32), torch.randperm(64) % 8), loss_fn


def dice_loss():
    def loss_fn(model, batch):
        predicted = model(batch[0]).sigmoid()
        return 1 - 2 * (predicted * batch[1]).sum() / (predicted.sum() + batch[1].sum())

    layers = (
        nn.Sequential(nn.Conv2d(i, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(True)) for i in (3, 16, 16)
    )
    model = nn.Sequential(*layers, nn.Conv2d(16, 1, 1))
    return model, lambda step: (torch.randn(64, 3, 24, 24), torch.rand(64, 1, 24, 24)), loss_fn


class Layer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.norm, self.qkv = fused, nn.RMSNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = (
            F.scaled_dot_product_attention(q, k, v, is_causal=True)
            if self.fused
            else (q @ k.mT).softmax(-1) @ v
        )
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def long_row(fused=True):
    model = nn.Sequential(Layer(fused), Layer(fused))
    return model, lambda step: torch.randn(1, 1536 if fused else 768, 16), lambda m, x: m(x).square().mean()


def attention_by_hand():
    return long_row(fused=False)


def normalised_advantages():
    def loss_fn(model, batch):
        ids, reward = batch
        advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
        scores = model(ids).log_softmax(-1).gather(2, ids.roll(-1, 1)[..., None]).mean((1, 2))
        return -(advantage * scores).mean()

    return language_model(), lambda step: (torch.randint(4000, (8, 128)), torch.rand(8)), loss_fn


def packed_sequences():
    def loss_fn(model, batch):
        x, document = batch
        place = torch.arange(len(document), device=x.device)
        mask = (document[:, None] == document) & (place[:, None] >= place)
        for layer in model:
            q, k, v = layer(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return x.square().mean()

    model = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
    return model, lambda step: (torch.randn(1, 1536, 16), torch.randint(9, (1536,)).sort()[0]), loss_fn


def forces_on_a_graph():
    def loss_fn(model, batch):
        x, (i, j) = batch[0].detach().requires_grad_(), batch[1]
        (forces,) = torch.autograd.grad(model(x[i] - x[j]).sum(), x, create_graph=True)
        return forces.square().mean()

    model = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))
    return model, lambda step: (torch.randn(200, 3), torch.randint(200, (2, 8000))), loss_fn


def two_views():
    def loss_fn(model, batch):
        z = F.normalize(model(torch.cat(batch)))
        scores = (5 * z @ z.T).fill_diagonal_(-1e9)
        return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(z) // 2))

    return nn.Linear(16, 16), lambda step: tuple(torch.randn(2, 500, 16)), loss_fn


def detection():
    anchors = torch.rand(400, 4)

    def loss_fn(model, batch):
        terms = []
        for out, target in zip(model(batch[0]), batch[1], strict=True):
            nearest = (anchors.to(out.device)[:, None] - target["boxes"]).abs().sum(-1).argmin(1)
            boxes, labels = target["boxes"][nearest], target["labels"][nearest]
            terms.append(F.l1_loss(out[:, :4], boxes) + F.cross_entropy(out[:, 4:], labels))
        return torch.stack(terms).mean()

    def make_batch(step):
        targets = [{"boxes": torch.rand(n, 4), "labels": torch.randint(3, (n,))} for n in range(9, 25, 2)]
        return torch.randn(8, 400, 12), targets

    hidden = (layer for width in (12, 128, 128) for layer in (nn.Linear(width, 128), nn.GELU()))
    return nn.Sequential(*hidden, nn.Linear(128, 7)), make_batch, loss_fn


def heat_equation():
    def loss_fn(model, batch):
        x = batch["inner"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (slope[:, 1] - curve[:, 0]).square().mean() + F.mse_loss(model(batch["edge"]), batch["value"])

    def make_batch(step):
        return {"inner": torch.rand(6000, 2), "edge": torch.rand(500, 2), "value": torch.randn(500, 1)}

    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    return model, make_batch, loss_fn


BUDGETS = {  # in MiB
    detection: 5,
    heat_equation: 8,
    two_views: 2,
    contrastive_towers: 20,
    packed_sequences: 5,
    forces_on_a_graph: 3,
    preference_pair: 24,
    capped_logits: 31,
    distillation: 10,
    graph_attention: 5.1,
    positives_against_negatives: 10,
    dice_loss: 4,
    long_row: 4,
    attention_by_hand: 5,
    normalised_advantages: 24,
}


@pytest.mark.parametrize("case", BUDGETS)
def test_it_trains_as_the_plain_loop_does_inside_the_budget(case):
    budget = int(BUDGETS[case] * MIB)
    reference, run = plain(case, steps=2, measure=True), lean(case, steps=2, measure=True, budget=budget)
    assert run.peak <= budget < 0.6 * reference.peak
    assert reference.error(run) < 1e-3
    assert run.losses == pytest.approx(reference.losses, rel=1e-4)


def test_a_graph_is_verified_on_a_few_of_its_nodes():
    run = lean(graph_attention, steps=1, plan={"tiling": {"tile": 2**20}})
    verification = run.trainer._controller.record.verification
    assert verification.status == "verified" and "5 rows" in verification.detail


def test_a_first_convolution_needs_little_more_than_its_measured_peak():
    def case():
        model = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 6))
        return model, lambda step: torch.randn(256, 3, 32, 32), lambda m, x: m(x).logsumexp(0).mean()

    budget = int(1.15 * plain(case, steps=2, measure=True).peak)
    assert lean(case, steps=2, measure=True, budget=budget).peak <= budget


@pytest.mark.parametrize("other", [{"weight_streaming": {}}, {"activation_checkpointing": {}}], ids="+".join)
def test_other_strategies_do_not_bring_the_logits_back(other):
    def case():
        def loss_fn(model, ids):
            return model(ids).softmax(-1).square().sum(-1).mean()

        model = nn.Sequential(nn.Embedding(9, 16), Layer(True), Layer(True), nn.Linear(16, 4000))
        return model, lambda step: torch.randint(9, (1, 512)), loss_fn

    run = lean(case, steps=2, measure=True, plan={"tiling": {"tile": 2**20}} | other)
    assert plain(case, steps=2).error(run) < 1e-3
    assert run.peak < 512 * 4000 * 4 / 2


def test_a_head_behind_tiles_keeps_the_sliced_loss():
    def case():
        model = nn.Sequential(nn.Embedding(4000, 16), Layer(True), nn.LayerNorm(16), nn.Linear(16, 4000))
        return model, lambda step: torch.randint(4000, (1, 512)), lambda m, x: F.cross_entropy(m(x)[0], x[0])

    run = lean(case, steps=1, plan={"tiling": {"tile": 2**18, "across_blocks": True}, "sliced_loss": {}})
    assert plain(case, steps=1).error(run) < 1e-3
    assert "Tiles the 1.00 MiB tensor" in row(run.trainer.report(), "tiling").reason  # the MLP's
