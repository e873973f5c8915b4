"""A simulation runs the user's own objects, and must leave no mark on them."""

import copy
import gc
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.predicted import plain_steps, trace_of
from leanstep.core import tracer
from leanstep.core.errors import TraceError, TraceTooLongError
from leanstep.tracing import simulation as simulation_module
from leanstep.tracing.fakes import fake_like, is_fake
from leanstep.tracing.footprint import footprint, peak_bytes
from leanstep.tracing.simulation import simulate, simulate_script, without_data
from leanstep.units import GIB, MIB
from tests.contract.tracing.support import CPU, H100, allocations, mean_square, operators, workload_of

both = pytest.mark.parametrize("hardware", [H100, CPU], ids=["cuda", "cpu"])


def state_of(workload):
    return copy.deepcopy((workload.model.state_dict(), workload.optimizer.state_dict()["state"]))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@both
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}, {"lr": torch.tensor(0.01)}])
def test_training_goes_on_exactly_as_without_a_simulation(hardware, options):
    results = []
    for interrupted in (False, True):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        workload = workload_of(
            loss_fn=lambda m, x: mean_square(m, x) * (random.random() + numpy.random.rand() + torch.rand(())),
            **copy.deepcopy(options) | ({"foreach": False} if "lr" in options else {}),
        )
        for _ in range(2):
            if interrupted:
                trace_of(workload, hardware, "bf16", attribute=True)
            plain_steps(workload, workload.batch, "cpu", steps=1)
        results.append(state_of(workload))
    assert_same(*results)


@both
def test_everything_is_restored_after_an_error(hardware):
    workload = workload_of()
    pending = workload.loss_fn(workload.model, workload.batch)
    gradient = workload.model[0].bias.grad = torch.ones(512)
    before, address = state_of(workload), workload.model[0].weight.data_ptr()
    with pytest.raises(KeyError, match="mine"), simulate(workload, hardware) as simulation:
        assert workload.model[0].bias.grad is None and is_fake(workload.model[0].bias)
        plain_steps(workload, simulation.batch, hardware.kind)
        workload.model.eval().cache = simulation.batch
        workload.model[3].weight.requires_grad_(False)
        workload.optimizer.param_groups[0]["lr"] = 5.0
        raise KeyError("mine")
    assert_same(state_of(workload), before)
    assert workload.model[0].bias.grad is gradient and workload.model[0].weight.data_ptr() == address
    assert workload.model.training and not hasattr(workload.model, "cache")
    assert workload.model[3].weight.requires_grad and workload.optimizer.param_groups[0]["lr"] == 1e-3
    assert gc.isenabled() and not tracer.simulated()
    pending.backward()  # a graph from before is still valid


@both
def test_tensors_outside_the_model_are_read_and_never_changed(hardware):
    teacher = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256))
    hidden = {"far": [[[[nn.Linear(256, 256), torch.Generator().manual_seed(1)]]]]}
    count, table, shared, history = torch.zeros(()), torch.ones(2**20), numpy.ones(3), []
    others = (teacher, hidden["far"][0][0][0][0])
    before = copy.deepcopy([module.state_dict() for module in others])

    def loss_fn(model, batch):
        count.add_(1), table.mul_(2), torch.from_numpy(shared).add_(1), count.unsqueeze_(0)
        assert count.item() == len(history) + 1
        history.append(batch + torch.rand(256, generator=hidden["far"][0][0][0][1]))
        for weight in hidden["far"][0][0][0][0].parameters():
            weight.data = weight.data * 0.5
        return (model(batch) - teacher(batch) - teacher(torch.ones(2, 256)).sum()).mean()

    trace = trace_of(workload_of(loss_fn=loss_fn), hardware)
    assert_same([module.state_dict() for module in others], before)
    assert all(p.grad is None and not is_fake(p) for module in others for p in module.parameters())
    assert count.shape == () and count == 0 and table.eq(1).all() and shared.sum() == 3 and not history
    assert torch.equal(hidden["far"][0][0][0][1].get_state(), torch.Generator().manual_seed(1).get_state())
    assert allocations(trace, bytes=4 * MIB, category="buffers")


def test_cuda_rules_end_with_the_simulation():
    def behaviour():
        with torch.autocast("cpu"):
            half = torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)
            return half.exp().dtype, nn.functional.dropout(half).grad_fn.name()

    before = behaviour()
    with simulate_script(H100):
        assert behaviour() == (torch.float32, "NativeDropoutBackward0") != before
    assert behaviour() == before


def test_a_model_larger_than_any_memory_is_built_and_traced():
    with without_data(H100), torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(2**17, 2**17, bias=False) for _ in range(2))).cuda().to("cuda:0")
        workload = workload_of(model, torch.randn(64, 2**17, device=0), optimizer=torch.optim.SGD)
    assert peak_bytes(trace_of(workload, H100), H100) == pytest.approx(256 * GIB, rel=0.001)


def test_small_tensors_hold_values_until_a_fake_is_written_into_them():
    with without_data(CPU):
        labels, large = torch.arange(10) % 3, torch.randn(2**21)
        part = (small := torch.zeros(8))[2:]
        assert labels.sum().item() == 9 and labels.nonzero().shape == (6, 1)
        assert is_fake(large) and not is_fake(part)
        small[:1] = large[:1]
    assert is_fake(part)


def test_a_fake_keeps_the_layout():
    tensor = torch.empty(4, 6, dtype=torch.float16).t()
    twin = fake_like(tensor)
    assert (twin.shape, twin.stride(), twin.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    assert is_fake(twin[1:]) and not is_fake(tensor)


def test_the_batch_can_be_made_to_forget_its_values():
    workload = workload_of(batch={"ids": torch.arange(2**20)[:5]})
    for keep_values in (True, False):
        with simulate(workload, H100, keep_values=keep_values) as simulation:
            assert is_fake(simulation.batch["ids"]) != keep_values
        assert [a.bytes for a in allocations(simulation.trace(), category="inputs")] == [40]


def test_checks_on_unknown_values_pass_and_are_listed():
    def loss_fn(model, batch):
        scores = model(batch)
        assert torch.isfinite(scores).all() and not scores.isnan().any() and not (scores.exp() < 0).any()
        assert scores[scores > 0].shape == (scores.numel(),) and len(scores.unique()) == scores.numel()
        return -torch.distributions.Normal(scores, scores.exp()).log_prob(batch).mean()

    assumptions = trace_of(workload_of(loss_fn=loss_fn), H100, attribute=True).assumptions
    assert any("every element" in text and "test_simulation.py:" in text for text in assumptions)
    assert any("condition" in text for text in assumptions)
    assert not trace_of(workload_of(), H100).assumptions


@pytest.mark.parametrize("is_on", [False, True])
def test_cudnn_benchmark_is_listed_where_it_is_on(is_on, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_on)
    workload = workload_of(nn.Conv2d(3, 8, 3), torch.randn(2, 3, 8, 8))
    assert any("cudnn.benchmark" in text for text in trace_of(workload, H100).assumptions) == is_on


def test_routing_spreads_tokens_and_repeats_under_recomputation():
    counts = []

    def route(scores):
        chosen = scores[:, :4].topk(1).indices.squeeze(1)
        counts.append(torch.bincount(chosen).tolist())
        return sum(scores[chosen == expert].square().sum() for expert in range(4))

    def loss_fn(model, batch):
        return torch.utils.checkpoint.checkpoint(route, model(batch), use_reentrant=False)

    with simulate(workload := workload_of(), H100) as simulation:
        loss_fn(workload.model, simulation.batch).backward()
    assert counts[0] == counts[1] and sum(counts[0]) == 512 and min(counts[0]) > 90


def test_an_error_that_a_guess_caused_says_so():
    def loss_fn(model, batch):
        if model(batch).sum() > 0:
            raise ValueError("too high")

    with pytest.raises(TraceError, match=r"depends on values.*too high"):
        trace_of(workload_of(loss_fn=loss_fn), H100)


@both
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, at: nn.functional.embedding(at, table),
        lambda table, at: nn.functional.embedding_bag(at[None], table),
        lambda table, at: table[at],
        lambda table, at: table.t()[:, at],
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.gather(0, at[:, None].expand(-1, 512)),
    ],
)
def test_reading_past_a_large_table_fails_as_it_does_for_real(hardware, kind, look_up):
    def reading(length):
        workload = workload_of(
            loss_fn=lambda m, x: mean_square(m, x) + look_up(m.table, torch.arange(length)).sum()
        )
        workload.model.table = kind(torch.randn(300, 512))
        return workload

    trace_of(reading(300), hardware)
    too_long = reading(301)
    with pytest.raises((IndexError, RuntimeError)):
        plain_steps(too_long, too_long.batch, "cpu", steps=1)
    with pytest.raises(IndexError, match="index 300, which is out of range for 300 entries"):
        trace_of(too_long, hardware)


def test_an_operator_without_shapes_is_run_on_invented_values_or_refused():
    library = torch.library.Library("leanstep_tests", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", lambda x: torch.cat([x, x]), "CPU")
    with simulate_script(H100) as simulation:
        assert torch.ops.leanstep_tests.doubled(torch.empty(2**20)).shape == (2**21,)
        with pytest.raises(TraceError, match="register_fake"):
            torch.ops.leanstep_tests.doubled(torch.empty(2**30))
    assert simulation.trace().uncertain_bytes == 8 * MIB


def test_a_custom_operator_whose_shapes_depend_on_values_is_refused():
    @torch.library.custom_op("leanstep_tests::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    with simulate_script(H100), pytest.raises(TraceError, match="depend on values"):
        positive(torch.empty(2**20))


def test_a_loop_that_a_guess_keeps_going_is_blamed_on_the_guess(monkeypatch):
    monkeypatch.setattr(simulation_module, "LONGEST_STEP", 1000)
    with simulate_script(H100), pytest.raises(TraceError, match="guessed values"):
        error = torch.empty(2**20)
        while error.norm() > 1e-3:
            error = error / 2


def test_lazy_layers_are_refused_before_they_take_fake_weights():
    with pytest.raises(TraceError, match="lazy"):
        trace_of(workload_of(nn.LazyLinear(4)), H100)


def test_an_endless_step_is_refused(monkeypatch):
    monkeypatch.setattr(simulation_module, "LONGEST_STEP", 1000)
    trace_of(workload_of(), H100, steps=12)  # the limit is for each step

    def loss_fn(model, batch):
        while True:
            batch = model(batch)

    with pytest.raises(TraceTooLongError, match="1,000 operators"):
        trace_of(workload_of(loss_fn=loss_fn), H100)


def test_a_compiled_model_is_traced_eagerly():
    def never(graph, inputs):
        raise AssertionError("compiled")

    plain = workload_of()
    compiled = workload_of(torch.compile(copy.deepcopy(plain.model), backend=never))
    assert peak_bytes(trace_of(compiled, H100), H100) == peak_bytes(trace_of(plain, H100), H100)


def test_code_that_names_cuda_runs_in_recomputation_too():
    def block(x):
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") is torch.float16
            return (x @ torch.ones(256, 256, device="cuda")).relu() * torch.tensor([2.0], device="cuda")

    def loss_fn(model, batch):
        return torch.utils.checkpoint.checkpoint(block, model(batch.cuda()), use_reentrant=False).sum()

    assert len(operators(trace_of(workload_of(loss_fn=loss_fn), H100, steps=1), "ones")) == 2


def test_host_memory_is_kept_apart_and_copies_are_counted():
    with simulate_script(H100) as simulation:
        device = torch.empty(2**20)
        host = tracer.put_on_host(torch.empty(2**20))
        host.copy_(device, non_blocking=True)
        doubled = host * 2
        assert tracer.is_on_host(host[1:]) and tracer.is_on_host(doubled)
        device[:1024].copy_(doubled[:1024])
    down, up = operators(simulation.trace(), "copy_")
    assert (down.download_bytes, down.upload_bytes, down.syncs) == (4 * MIB, 0, False)
    assert (up.download_bytes, up.upload_bytes, up.syncs) == (0, 4096, True)
    result = footprint(simulation.trace(), H100)
    assert (result.peak_allocated_bytes, result.host_bytes) == (4 * MIB, 8 * MIB)


def test_other_modes_and_inference_mode_work_on_top():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.calls += 1
            return operator(*args, **(kwargs or {}))

    workload = workload_of()
    with simulate(workload, H100) as simulation:
        with Counting() as counting:
            plain_steps(workload, simulation.batch, "cuda")
        with torch.inference_mode():
            assert is_fake(workload.model(simulation.batch).t().reshape(-1))
    assert counting.calls and peak_bytes(simulation.trace(), H100) == peak_bytes(
        trace_of(workload, H100), H100
    )


def test_results_given_by_out_are_sized_and_typed():
    with simulate_script(H100):
        matrix = torch.empty(2048, 1024, dtype=torch.bfloat16)
        assert torch.mm(matrix, matrix.t(), out=matrix.new_empty(0)).shape == (2048, 2048)
        assert torch.mm(matrix, matrix.t(), out_dtype=torch.float32).dtype is torch.float32
        assert is_fake(torch.empty(0).resize_(2**28))


@both
def test_second_derivatives_and_unscaling_work(hardware):
    with simulate(workload := workload_of(), hardware) as simulation:
        weights = list(workload.model.parameters())
        slopes = torch.autograd.grad(
            mean_square(workload.model, simulation.batch), weights, create_graph=True
        )
        sum(slope.square().sum() for slope in slopes).backward()
        overflowed = torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_([w.grad for w in weights], overflowed, torch.ones(1))
        assert not overflowed.item() and is_fake(nn.utils.clip_grad_norm_(weights, 1.0))


def test_a_pretrained_model_is_built_from_its_configuration_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.BertConfig(num_hidden_layers=1, dtype="bfloat16").save_pretrained(tmp_path)
    with without_data(H100):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path, num_labels=7, device_map="auto", attn_implementation="eager"
        )
    assert model.classifier.out_features == 7 and model.config._attn_implementation == "eager"
    assert is_fake(model.get_input_embeddings().weight) and model.dtype is torch.bfloat16
    with pytest.raises(OSError):
        transformers.BertModel.from_pretrained(tmp_path)  # outside, the weights are needed again


@pytest.mark.parametrize("building", [without_data, simulate_script])
def test_weights_may_start_from_a_narrow_truncated_normal(building):
    with building(H100):
        large, small = (nn.init.trunc_normal_(torch.empty(n, n), 0, 0.02, -0.04, 0.04) for n in (1024, 16))
        assert is_fake(large) and 0 < small.abs().max() <= 0.04


def test_building_that_loops_on_guessed_values_is_refused(monkeypatch):
    monkeypatch.setattr(simulation_module, "_MOST_GUESSES", 50)
    with without_data(H100), pytest.raises(TraceError, match="runs on and on"):
        while (torch.empty(1024, 1024).normal_(0, 0.02) > 0.1).any():
            pass
