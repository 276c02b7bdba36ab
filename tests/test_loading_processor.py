"""A multimodal checkpoint needs its processor, and the packages behind it, only for images."""

import json

import pytest
import transformers
from datasets import Dataset
from peft import LoraConfig
from support.published import write_published
from support.tiny import TEMPLATE, exchanges, logged, saved, settings

from trainer_ext import SFTConfig, SFTTrainer
from trainer_ext.errors import InputError

CHAT = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6 w7"}]


@pytest.fixture
def folder(tmp_path):
    """Qwen3.5 with a processor that needs torchvision, and a chat template that only the processor reads."""
    if transformers.utils.is_torchvision_available():
        pytest.skip("needs an environment without torchvision")
    write_published("Qwen3.5-35B-A3B", tmp_path)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return tmp_path


def trainer_for(folder, dataset):
    config = SFTConfig(**settings(folder / "out", max_steps=1), model_init_kwargs={"use_kernels": False})
    return SFTTrainer(str(folder), config, train_dataset=dataset, peft_config=LoraConfig(r=2))


def test_text_trains_with_the_tokenizer_alone(folder):
    trainer = trainer_for(folder, Dataset.from_dict({"messages": [CHAT] * 4}))
    trainer.train()
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).startswith("w3 w5 <eos> w4 w6 w7")
    assert logged(trainer, "loss")[0] > 3
    assert trainer.args.ddp_find_unused_parameters


@pytest.mark.parametrize("streamed", [False, True])
def test_images_name_the_extra_that_they_need(folder, streamed):
    dataset = Dataset.from_dict({"messages": [CHAT], "images": [["cat.png"]]})
    with pytest.raises(InputError, match=r"trainer-ext\[vision\]"):
        trainer_for(folder, dataset.to_iterable_dataset().map(dict) if streamed else dataset)


def test_a_damaged_tokenizer_gets_one_message(tmp_path):
    saved(tmp_path)
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=r"The tokenizer of .* cannot be read"):
        trainer_for(tmp_path, exchanges())
