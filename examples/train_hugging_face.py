"""Hugging Face's Trainer on CPU ranks, with evaluations and a slow save. It needs `transformers[torch]`.

    stream-svc exec --out events --serve -- torchrun --master-addr 127.0.0.1 --nproc-per-node 4 \
        examples/train_hugging_face.py

The script knows nothing of the probe.
"""

import argparse
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

VOCABULARY, TOKENS = 64, 16


class Model(GPT2LMHeadModel):
    """Sleeps stand for the card's work, and for a slow disk."""

    pass_seconds = 0.2
    save_seconds = 0.0

    def forward(self, input_ids, labels):
        time.sleep(self.pass_seconds)
        return super().forward(input_ids=input_ids, labels=labels, use_cache=False)

    def save_pretrained(self, *arguments, **options):
        time.sleep(self.save_seconds)
        super().save_pretrained(*arguments, **options)


def samples(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (count, TOKENS))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--save-seconds", type=float, default=20)
    parser.add_argument("--slow-rank", type=int, help="this rank computes 40%% slower")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=arguments.steps,
            eval_strategy="steps",
            eval_steps=arguments.steps // 4,
            save_steps=arguments.steps * 5 // 8,
            report_to="none",
            disable_tqdm=True,
        )
        Model.save_seconds = arguments.save_seconds
        if settings.process_index == arguments.slow_rank:
            Model.pass_seconds *= 1.4
        sizes = {"n_positions": TOKENS, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = Model(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes))
        Trainer(model, settings, train_dataset=samples(4096), eval_dataset=samples(256)).train()


if __name__ == "__main__":
    main()
