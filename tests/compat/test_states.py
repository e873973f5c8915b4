"""States that a release saved load in one process, and train on as a plain loop would."""

import pytest
import torch

from leanstep import EMA
from tests.compat import programs
from tests.compat.programs import batches, plain_weights, stack, tiny, trainer_for, weights


@pytest.mark.parametrize("strategy", ["fsdp", "sharded_optimizer"])
def test_a_state_of_two_ranks_goes_on_in_one_process(release, strategy):
    state, loader = release / f"state_{strategy}", batches(64)
    assert len(list(state.glob("leanstep-shards-*/*.distcp"))) == 2
    with trainer_for(tiny(), mixed_precision="no", max_grad_norm=0.1) as trainer:
        trainer.load_state(state)
        result = trainer.fit(loader, steps=8, progress=False)
    assert (len(result.losses), trainer.steps) == (8 - programs.SHARDED_STEPS, 8)
    wanted = plain_weights(tiny(), loader, 8, max_grad_norm=0.1)
    torch.testing.assert_close(weights(trainer.model), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("asked", ["fp16", "auto"])
def test_an_fp16_state_goes_on_at_its_loss_scale(release, asked):
    loader, dtypes = batches(64), []

    def loss_fn(model, batch):
        dtypes.append(torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"))
        return programs.steep_loss(model, batch)

    with trainer_for(tiny(), loss_fn, mixed_precision=asked) as trainer:
        trainer.load_state(release / "state_fp16")
        # At the first scale every one of these would overflow.
        assert [trainer.step(batch).updated for batch in loader] == [True] * 4
    assert dtypes[-1] == torch.float16
    steps = programs.FP16_STEPS + 4
    wanted = plain_weights(tiny(), loader, steps, loss=programs.steep_loss, precision="fp16")
    torch.testing.assert_close(weights(trainer.model), wanted, atol=2e-3, rtol=0)


def test_the_moving_average_goes_on(release):
    loader, ema, averaged = batches(), EMA(0.9), stack()
    with programs.clipped_trainer() as trainer:
        trainer.load_state(release / "state")
        trainer.fit(loader, steps=4, callbacks=[programs.Count(), ema], progress=False)
    ema.copy_to(averaged)
    wanted, *later = (plain_weights(stack(), loader, steps, max_grad_norm=1.0) for steps in range(1, 5))
    for step in later:
        wanted.lerp_(step, 0.1)
    torch.testing.assert_close(weights(averaged), wanted, atol=1e-4, rtol=0)
