"""Fine-tune the pretrained distilgpt2 through TRL, with one line of leanstep.

    python recipes/supervised_fine_tuning.py [--small] [--budget SIZE]

Everything else is a stock `SFTTrainer` script. Needs transformers, TRL and datasets.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from leanstep.integrations.transformers import lean_trainer

NAME = "distilbert/distilgpt2"


def tiny():
    letters = {chr(number): number for number in range(128)}
    core = Tokenizer(models.BPE(letters, merges=[]))
    sizes = {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = AutoModelForCausalLM.from_config(GPT2Config(**sizes))
    return model, PreTrainedTokenizerFast(tokenizer_object=core, eos_token=chr(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a tiny model, for a few seconds")
    parser.add_argument("--budget")
    args = parser.parse_args()

    torch.manual_seed(0)
    if args.small:
        (model, tokenizer), budget = tiny(), "auto" if torch.cuda.is_available() else "12MiB"
    else:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
        budget = "1700MiB"
    data = Dataset.from_dict({"text": [text[:1500] for text in topics.values() if len(text) > 1500]})

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "max_steps": 8,
            "max_length": 128,
            "logging_steps": 4,
            "save_strategy": "no",
            "bf16": False,
        }
        config = SFTConfig(folder, learning_rate=3e-3 if args.small else 1e-4, report_to=[], **settings)
        Trainer = lean_trainer(SFTTrainer, budget=args.budget or budget)  # the one line
        trainer = Trainer(model=model, args=config, train_dataset=data, processing_class=tokenizer)
        trainer.train()
    print(trainer.lean.report())
    first, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    print(f"Loss: {first:.3f} at first, {last:.3f} at the end")
    assert last < first


if __name__ == "__main__":
    main()
