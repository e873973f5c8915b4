"""fit shares out batches, and a state saved by some ranks loads on any number."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

import leanstep
from tests.e2e.distributed.cases import (
    LAYOUTS,
    assert_same,
    build,
    outcome,
    plain,
    plain_steps,
    share,
    tagged,
)


def trainer_for(layout, case="tagger", steps=4):
    model, optimizer, loss_fn, batches = build(case, steps)
    options = {"plan": LAYOUTS[layout], "mixed_precision": "no", "verify": False}
    return leanstep.LeanTrainer(model, optimizer, loss_fn, "1GiB", **options), batches


def dataset():
    torch.manual_seed(1)
    return StackDataset(**tagged(11))  # in batches of 5, the last has fewer rows than there are ranks


def fit(layout):
    trainer, _ = trainer_for(layout)
    loader = DataLoader(dataset(), batch_size=5, shuffle=True)
    torch.manual_seed(2 + dist.get_rank())  # so each rank's loader shuffles in its own way
    with trainer:
        losses = trainer.fit(loader, epochs=1, progress=False).losses
        validation = trainer.evaluate(DataLoader(dataset(), batch_size=11))
    return outcome(trainer.model, trainer.optimizer, losses) | {"validation": validation}


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_fit_trains_on_each_row_once(two, layout):
    model, optimizer, loss_fn, _ = build("tagger")
    loader = DataLoader(dataset(), batch_size=5, shuffle=True)
    torch.manual_seed(2)
    expected = plain_steps(model, optimizer, loss_fn, loader)
    validation = loss_fn(model, next(iter(DataLoader(dataset(), batch_size=11)))).item()
    assert_same(two.run(fit, layout), expected | {"validation": validation})


def fit_sharded():
    trainer, _ = trainer_for("in_place")
    data = dataset()
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=False, drop_last=True))
    losses = trainer.fit(loader, progress=False).losses
    return outcome(trainer.model, trainer.optimizer, losses)


def test_a_sharded_loader_is_taken_as_it_is(two):
    model, optimizer, loss_fn, _ = build("tagger")
    loader = DataLoader(torch.utils.data.Subset(dataset(), range(10)), batch_size=4)
    assert_same(two.run(fit_sharded), plain_steps(model, optimizer, loss_fn, loader))


def one_more_step(layout, folder):
    trainer, batches = trainer_for(layout)
    with trainer:
        if leanstep.has_state(folder):
            trainer.load_state(folder)
        trainer.step(share(batches[trainer.steps]))
        trainer.save_state(folder)
    return outcome(trainer.model, trainer.optimizer, [])


def test_resuming_across_numbers_of_ranks_and_layouts(crews, tmp_path):
    crews(2).run(one_more_step, "fsdp", tmp_path)
    crews(3).run(one_more_step, "sharded_optimizer", tmp_path)
    assert len(list(tmp_path.glob("leanstep-shards-*/.metadata"))) == 1
    crews(2).run(one_more_step, "ddp", tmp_path)
    assert not list(tmp_path.glob("leanstep-shards-*"))
    expected = plain("tagger", steps=4)
    del expected["losses"]
    assert_same(crews(3).run(one_more_step, "fsdp", tmp_path), expected)


def use_and_reload(folder):
    trainer, batches = trainer_for("fsdp", "tied_weights", 2)
    trainer.step(share(batches[0]))
    with pytest.raises(leanstep.UsageError, match="whole_model"):
        trainer.model(batches[0][0])
    with trainer.whole_model():
        first = copy.deepcopy(trainer.model).state_dict()
    trainer.save_state(folder)
    trainer.step(share(batches[0]))
    trainer.load_state(folder)
    trainer.step(share(batches[1]))

    with pytest.raises(leanstep.StateError, match="Cannot save"):
        trainer.save_state(folder / "leanstep-state.json" / "inside a file")
    if trainer.is_main:
        (next(folder.glob("leanstep-shards-*")) / "__1_0.distcp").write_bytes(b"damaged")
    with pytest.raises(leanstep.StateError, match="damaged"):
        trainer.load_state(folder)
    trainer.close()
    return {"first": first, "weights": trainer.model.state_dict()}


def test_a_sharded_model_can_be_used_whole_and_reloaded_and_outlasts_bad_states(two, tmp_path):
    expected = {
        "first": plain("tied_weights", steps=1)["weights"],
        "weights": plain("tied_weights", steps=2)["weights"],
    }
    assert_same(two.run(use_and_reload, tmp_path), expected)
