"""Time SFT steps on the reference model, with stock TRL + PEFT and with trainer_ext: rank-16 LoRA, checkpointing."""

import argparse
import gc
import importlib
import tempfile

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from workload import VOCAB, ceilings, forward_flops, lora, now, peak_gib, qwen3_30b, word_tokenizer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds = []

    def on_step_begin(self, *_, **__):
        torch.cuda.reset_peak_memory_stats()
        self.start = now()

    def on_step_end(self, *_, **__):
        self.seconds.append(now() - self.start)
        self.peak = peak_gib()


def step_seconds(stack: str, rows: int, length: int, layers: int) -> tuple[float, float]:
    """The median of three steps after the first, and the last one's peak GiB."""
    library = importlib.import_module(stack)
    trainer = library.SFTTrainer(
        qwen3_30b(layers),
        processing_class=word_tokenizer(),
        peft_config=lora(16),
        callbacks=[watch := Stopwatch()],
        train_dataset=Dataset.from_dict({"input_ids": torch.randint(20000, 100000, (4 * rows, length)).tolist()}),
        args=library.SFTConfig(
            tempfile.mkdtemp(),
            max_steps=4,
            per_device_train_batch_size=rows,
            max_length=length,
            bf16=True,
            activation_checkpointing=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.accelerator.free_memory()
    return sorted(watch.seconds[1:])[1], watch.peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    layers, (_, flops) = parser.parse_args().layers, ceilings()
    print(torch.cuda.get_device_name())
    for rows, length in ((1, 2048), (4, 2048), (1, 8192)):
        tokens = rows * length
        floor = 3 * tokens * (forward_flops(layers) + 2 * VOCAB * 2048) / flops / 1e6
        for stack in ("trl", "trainer_ext"):
            gc.collect()
            torch.cuda.empty_cache()
            seconds, peak = step_seconds(stack, rows, length, layers)
            print(
                f"{rows} x {length} tokens, {stack}: {tokens / seconds:.0f} tokens/s (floor {tokens / floor:.0f});"
                f" peak {peak:.1f} GiB",
                flush=True,
            )
