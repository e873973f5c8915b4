"""A lean trainer ends with the stock trainer's weights and logs, in less memory."""

import os

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import leanstep
from leanstep.integrations.transformers import lean_trainer
from tests.contract.loops.support import Seen, in_half

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(126))]
STEPS = 3
TIMED = ("runtime", "per_second", "time")


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama(layers=3):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def rows(count=48, length=32):
    """With an uneven number of labels, so that the batches of an update weigh differently."""
    tokens = torch.randint(2, len(WORDS), (count, length), generator=torch.Generator().manual_seed(0))
    ignored = torch.arange(length) < torch.arange(count)[:, None] % 17
    return [
        {"input_ids": x, "labels": y} for x, y in zip(tokens, tokens.masked_fill(ignored, -100), strict=True)
    ]


def texts(seed, count=24, length=24):
    numbers = torch.randint(2, len(WORDS), (count, length), generator=torch.Generator().manual_seed(seed))
    return [" " + " ".join(WORDS[number] for number in row) for row in numbers]


def arguments(kind, folder, **changes):
    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(str(folder), **usual | changes)


class MeasuresLastStep(TrainerCallback):
    def __init__(self, seen):
        self.seen = seen

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if state.global_step == STEPS - 1:
            self.seen.begin_measuring(model, optimizer)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEPS:
            self.seen.end_measuring()


def trained(kind, budget, *, lean=(), resume=None, **parts):
    trainer, seen = (lean_trainer(kind, budget=budget, **dict(lean)) if budget else kind)(**parts), Seen()
    trainer.add_callback(MeasuresLastStep(seen))
    with seen.weights_of(trainer.model):
        trainer.train(resume_from_checkpoint=resume)
    history = trainer.state.log_history
    seen.log = [{k: v for k, v in line.items() if not k.endswith(TIMED)} for line in history]
    seen.lean, seen.trainer = getattr(trainer, "lean", None), trainer
    return seen


@pytest.mark.parametrize("adapters", [False, True], ids=["full", "lora"])
def test_trainer_with_accumulation_and_evaluation(tmp_path, adapters):
    def train(budget):
        model = llama()
        if adapters:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(
                r=2, target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM"
            )
            model = peft.get_peft_model(model, config)
        changes = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        return trained(
            Trainer,
            budget,
            model=model,
            args=arguments(TrainingArguments, tmp_path, include_num_input_tokens_seen="all", **changes),
            train_dataset=rows(),
            eval_dataset=rows(6),
            compute_metrics=lambda found: {"spread": float(found.predictions.std())},
        )

    lean = in_half(train)
    assert {"grad_norm", "eval_spread", "num_input_tokens_seen"} <= {key for line in lean.log for key in line}
    assert lean.lean.report().verification.status == "verified"


def test_checkpoints_pass_between_lean_and_stock(tmp_path):
    def train(budget, folder, resume=None):
        torch.manual_seed(0)
        args = arguments(TrainingArguments, tmp_path / folder, save_strategy="steps", save_steps=1)
        lean = {"plan": {"activation_checkpointing": {}, "lean_update": {"fused": True}}}
        start = resume and str(tmp_path / resume)
        return trained(
            Trainer, budget, lean=lean, resume=start, model=llama(1), args=args, train_dataset=rows()
        )

    stock = train(None, "stock")
    lean = train("1GiB", "lean", resume="stock/checkpoint-1")
    for run in (lean, train(None, "again", resume="lean/checkpoint-2")):
        stock.log, run.log = stock.log[:STEPS], run.log[:STEPS]
        stock.assert_same(run)


def test_a_subclass_keeps_its_loss_and_its_counters_through_planning_and_a_retry(
    tmp_path, monkeypatch, caplog
):
    class Counting(Trainer):
        calls = steps = 0

        def training_step(self, *args, **kwargs):
            self.steps += 1
            return super().training_step(*args, **kwargs)

        def compute_loss(self, model, inputs, **_):
            self.calls += 1
            loss = model(input_ids=inputs.pop("input_ids")).logits.square().mean() * self.calls
            if self.state.global_step == 1 and os.environ.pop(
                "RUNS_OUT", None
            ):  # where no retry can put it back
                loss.register_hook(run_out)
            return loss

    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    runs = []
    for budget in (None, "1GiB"):
        torch.manual_seed(0)
        monkeypatch.setenv("RUNS_OUT", budget or "")
        args = arguments(TrainingArguments, tmp_path, gradient_checkpointing=True)
        runs.append(trained(Counting, budget, model=llama(1), args=args, train_dataset=rows()))
    runs[0].assert_same(runs[1])
    assert (runs[1].trainer.calls, runs[1].trainer.steps) == (STEPS, STEPS)
    assert "retrying the batch" in caplog.text
    assert any(
        value is True and "checkpointing" in key for key, value in vars(runs[1].trainer.model.model).items()
    )


def trl_parts(columns):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    return {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}


def test_supervised_fine_tuning(tmp_path):
    trl = pytest.importorskip("trl")

    def train(budget):
        args = arguments(trl.SFTConfig, tmp_path)
        return trained(trl.SFTTrainer, budget, model=llama(4), args=args, **trl_parts({"text": texts(0)}))

    run = in_half(train)
    assert {"mean_token_accuracy", "num_tokens"} <= run.log[0].keys()
    report = run.lean.report()  # after training, when TRL has its own tile and its checkpoints back
    assert report.fits and report.chosen.peak_allocated_bytes <= report.budget_bytes
    assert not any("has changed" in note for note in report.assumptions)


def test_direct_preference_optimisation(tmp_path):
    trl = pytest.importorskip("trl")

    def train(budget):
        parts = trl_parts({"prompt": texts(0, length=4), "chosen": texts(1), "rejected": texts(2)})
        args = arguments(trl.DPOConfig, tmp_path)
        return trained(trl.DPOTrainer, budget, model=llama(4), ref_model=llama(1), args=args, **parts)

    assert "rewards/margins" in in_half(train).log[0]


def test_group_relative_policy_optimisation_generates_once_for_each_batch(tmp_path):
    trl = pytest.importorskip("trl")
    runs = []
    for budget in (None, "1GiB"):
        torch.manual_seed(0)
        generated = []

        def reward(completions, generated=generated, **_):
            generated.append(completions)
            return [float(text.count("1")) for text in completions]

        args = arguments(trl.GRPOConfig, tmp_path, num_generations=4, max_completion_length=4)
        parts = trl_parts({"prompt": texts(0, length=4)}) | {"reward_funcs": reward, "args": args}
        lean = {"plan": {"activation_checkpointing": {}}}
        runs.append((trained(trl.GRPOTrainer, budget, lean=lean, model=llama(1), **parts), generated))
    runs[0][0].assert_same(runs[1][0])
    assert runs[0][1] == runs[1][1] and len(generated) == STEPS
    assert "activation_checkpointing" in runs[1][0].strategies()


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 16, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)

    def train(budget):
        model = library.SentenceTransformer(str(tmp_path), device="cpu")
        return trained(
            library.SentenceTransformerTrainer,
            budget,
            model=model,
            args=arguments(library.SentenceTransformerTrainingArguments, tmp_path),
            train_dataset=trl_parts({"anchor": texts(0), "positive": texts(1)})["train_dataset"],
            loss=MultipleNegativesRankingLoss(model),
        )

    in_half(train)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (dict, {}, "takes a Trainer class"),
        (Trainer, {"max_grad_norm": 1.0}, "trainer's own"),
        (Trainer, {"budjet": 1}, "no option 'budjet'"),
        (Trainer, {"budget": "much"}, "much"),
    ],
)
def test_bad_arguments(kind, options, message):
    with pytest.raises(leanstep.UsageError, match=message):
        lean_trainer(kind, **options)


def test_an_unsupported_version_is_named(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(leanstep.UsageError, match=r"this is 4\.57\.1.*leanstep\[transformers\]"):
        lean_trainer(Trainer)
