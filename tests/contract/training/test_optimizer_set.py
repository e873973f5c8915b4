"""Several optimizers behind one seam update as they do when stepped in turn."""

import pytest
import torch

import leanstep
from leanstep import LeanTrainer, UsageError
from leanstep.runtime.optimizer_set import OptimizerSet
from tests import models
from tests.plain import lean, plain


def case():
    return models.tower(16, 3), models.labelled(64, 16), models.classify


def two(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    return torch.optim.AdamW(matrices, lr=1e-3, eps=1e-4), torch.optim.SGD(rest, lr=0.01, momentum=0.9)


class InTurn:
    def __init__(self, model):
        self.parts = two(model)

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


@pytest.mark.parametrize(
    "plan",
    [{}, {"lean_update": {"slice_bytes": 512}}, {"lean_update": {"fused": True}, "update_in_backward": {}}],
    ids=["whole", "sliced", "in_backward"],
)
def test_each_parameter_is_updated_by_its_own_optimizer(plan):
    run = lean(case, optimizer=lambda model: OptimizerSet(two(model)), plan=plan)
    assert plain(case, optimizer=InTurn).error(run) < 1e-4
    assert all(part.state for part in run.optimizer.parts)


def test_a_parameter_in_two_optimizers_is_refused():
    model = case()[0]
    with pytest.raises(UsageError, match="same parameter"):
        OptimizerSet([torch.optim.SGD(model.parameters()), torch.optim.Adam(model.parameters())])


def test_a_trainer_takes_lists_of_optimizers_and_schedulers_and_resumes_them(tmp_path):
    def set_up():
        torch.manual_seed(0)
        model = models.tower()
        matrices, rest = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        optimizers = [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, eps=1e-4)]
        return model, optimizers, [torch.optim.lr_scheduler.StepLR(part, 1, 0.5) for part in optimizers]

    expected, optimizers, schedulers = set_up()
    for step in range(4):
        expected.zero_grad()
        models.classify(expected, models.labelled()(step)).backward()
        for part in (*optimizers, *schedulers):
            part.step()

    for steps in (range(2), range(2, 4)):
        model, optimizers, schedulers = set_up()
        plan = {"lean_update": {"slice_bytes": 256}, "update_in_backward": {}}
        trainer = LeanTrainer(
            model, optimizers, models.classify, device="cpu", scheduler=schedulers, plan=plan
        )
        if steps.start:
            trainer.load_state(tmp_path)
        for step in steps:
            trainer.step(models.labelled()(step))
        trainer.save_state(tmp_path)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert leanstep.plan(model, optimizers, models.classify, models.labelled()(0), gpu="t4").fits
