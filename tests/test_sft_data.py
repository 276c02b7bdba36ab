"""What SFTTrainer makes of rows: their tokens, their labels, and their lengths."""

import json

import pytest
import trl
from datasets import Dataset
from support.data_files import assistant, calling, jsonl, own_cache, tokenizer_for, user, write  # noqa: F401
from support.tiny import settings, tiny, token_lists, tokenizer, words
from transformers import ProcessorMixin

from trainer_ext import SFTConfig, SFTTrainer
from trainer_ext.data.chat_template import ChatTemplate
from trainer_ext.data.columns import Columns, sft_forms
from trainer_ext.data.sft_data import RowTokenizer
from trainer_ext.errors import InputError
from trainer_ext.recipe.datasets import from_files

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("Hi"), assistant("Hello")]
TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}


def trainer_for(folder, rows, vocabulary=None, stack=SFTTrainer, context=4096, **options):
    vocabulary = vocabulary or tokenizer_for("qwen3")
    model = tiny("llama", vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=context)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return stack(model, SFTConfig(**settings(folder, **options)), train_dataset=dataset, processing_class=vocabulary)


def prepared(*args, **options):
    rows = trainer_for(*args, **options).train_dataset
    return [(row["input_ids"], row["labels"]) for row in rows]


def learned(vocabulary, labels):
    return vocabulary.decode([label for label in labels if label != -100])


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"text": "Some text"}, {}),
        ({"text": "Ended<|im_end|>"}, {}),
        ({"completion": "Text", "other": 1}, {"dataset_text_field": "completion"}),
        ({"prompt": "2 + 2 =", "completion": " 4"}, {}),
        ({"prompt": "2 + 2 =", "completion": " 4"}, {"completion_only_loss": False}),
        ({"prompt": CHAT[:2], "completion": CHAT[2:], "chat_template_kwargs": {"enable_thinking": False}}, {}),
        ({"prompt": CHAT[:2], "completion": [*CHAT[2:], *CHAT[1:]]}, {"assistant_only_loss": True}),
        ({"messages": CHAT, "tools": json.dumps([TOOL])}, {}),
        ({"messages": CHAT + CHAT[1:], "tools": [TOOL]}, {"assistant_only_loss": True, "max_length": 600}),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}, {"completion_only_loss": True}),
    ],
)
def test_clean_rows_get_the_tokens_and_labels_of_stock_trl(tmp_path, row, options):
    assert prepared(tmp_path, [row], **options) == prepared(tmp_path, [row], stack=trl.SFTTrainer, **options)


class TextProcessor(ProcessorMixin):
    """Answers as the processor of a multimodal model does: in batches."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, chat_template=tokenizer.chat_template)

    def __len__(self):
        return len(self.tokenizer)

    def __call__(self, text, images=None, videos=None, audio=None, **kwargs):
        return self.tokenizer([text] if isinstance(text, str) else text, **kwargs)


def test_a_processor_gives_the_rows_of_stock_trl_and_honors_weights(tmp_path):
    processor = TextProcessor(tokenizer_for("qwen3_5_think"))
    for rows in ([{"prompt": "a", "completion": "b"}], [{"prompt": CHAT[:2], "completion": CHAT[2:]}]):
        assert prepared(tmp_path, rows, processor) == prepared(tmp_path, rows, processor, trl.SFTTrainer)
    ((_, labels),) = prepared(tmp_path, [{"messages": [user("Hi"), assistant("MISTAKE", weight=0)]}], processor)
    assert learned(processor.tokenizer, labels) == "<|im_start|>user\nHi"


SHARE_GPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
]
ALPACA = {"instruction": "Add.", "input": "1 and 2", "output": "3"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("row", "clean", "options"),
    [
        ({"conversations": SHARE_GPT}, {"messages": CHAT}, {}),
        ({"conversations": SHARE_GPT[1:], "system": "Be brief."}, {"messages": CHAT}, {"assistant_only_loss": True}),
        ({"conversations": CHAT}, {"messages": CHAT}, {}),
        ({"prompt": "Hi", "prompt_id": "a", "messages": CHAT}, {"messages": CHAT}, {}),
        ({"messages": str(CHAT)}, {"messages": CHAT}, {}),
        (ALPACA, {"prompt": [user("Add.\n\n1 and 2")], "completion": [assistant("3")]}, {}),
    ],
)
def test_published_forms_train_as_the_clean_row_does(tmp_path, row, clean, options, stream):
    rows = Dataset.from_list([row]).to_iterable_dataset() if stream else [row]
    assert prepared(tmp_path, rows, **options) == prepared(tmp_path, [clean], stack=trl.SFTTrainer, **options)


ARGUMENTS = [{"amount": 2, "share": 0.3}, {"amount": 2.5, "tolerance": 1e-12, "city": "Zürich"}]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4_v10", "deepseekv3"])
def test_tool_arguments_as_text_and_as_objects_train_as_written(tmp_path, template):
    vocabulary = tokenizer_for(template)
    texts = [json.dumps(each, ensure_ascii=False) for each in ARGUMENTS]
    # DeepSeek-V3's template alone takes the text.
    taken = texts if template == "deepseekv3" else ARGUMENTS
    wanted = [vocabulary.apply_chat_template([user("go"), calling(each)])["input_ids"] for each in taken]
    as_openai = [{"messages": [user("go"), calling(text) | {"content": None}]} for text in texts]
    path = write(tmp_path / "a.jsonl", jsonl({"messages": [user("go"), calling(each)]} for each in ARGUMENTS))
    for rows in (as_openai, from_files([path], Columns({}, sft_forms("text"), text_field="text"))):
        assert [input_ids for input_ids, _ in prepared(tmp_path, rows, vocabulary)] == wanted


@pytest.mark.parametrize("assistant_only", [False, True])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4_v10", "deepseekv3"])
def test_a_turn_of_weight_0_is_context_only(tmp_path, template, assistant_only):
    vocabulary = tokenizer_for(template)
    weights = [None, 0, None, 1, 0, 0, None, 1]
    messages = [
        user(" Q1\n"),
        assistant("MISTAKE"),
        user("Q2"),
        assistant("RIGHT"),
        user("QUIET"),
        calling({"x": "BADCALL"}),
        {"role": "tool", "content": "R"},
        assistant("DONE"),
    ]
    weighted = [message | {"weight": weight} for message, weight in zip(messages, weights, strict=True)]
    rows = Dataset.from_dict({"messages": [json.dumps(messages), json.dumps(weighted)]})
    plain, masked = prepared(tmp_path, rows, vocabulary, assistant_only_loss=assistant_only)
    assert masked[0] == plain[0]
    everything = learned(vocabulary, plain[1])
    kept = learned(vocabulary, masked[1])
    assert "MISTAKE" in everything and "BADCALL" in everything
    assert not any(word in kept for word in ("MISTAKE", "QUIET", "BADCALL"))
    assert ("Q1" in kept) != assistant_only
    # The good turns keep their end-of-turn tokens.
    assert kept.partition("DONE")[1:] == everything.partition("DONE")[1:]
    assert kept.partition("RIGHT")[2][:5] == everything.partition("RIGHT")[2][:5] != ""


def test_the_end_of_a_turn_of_weight_0_is_not_learned_either_with_or_without_offsets(monkeypatch):
    vocabulary = tokenizer_for("qwen3")
    row = {"messages": [user("Q1"), assistant("MISTAKE", weight=0), user("Q2"), assistant("LAST", weight=0)]}
    for is_fast in (True, False):
        monkeypatch.setattr(type(vocabulary), "is_fast", is_fast)
        labels = RowTokenizer(ChatTemplate(vocabulary), "train", "text", False, False)(row, 0)["labels"]
        assert learned(vocabulary, labels) == "<|im_start|>user\nQ1Q2"


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"messages": [user("a"), {"role": "narrator", "content": "b"}]}, "qwen3", "Row 2 .* the role `narrator`"),
        ({"messages": [user("a"), calling({"x": 1})]}, "gemma3", "Row 2 .* no place for tool calls"),
        ({"messages": [user([{"type": "text", "text": "a"}])]}, "qwen3", "Row 2 .* a list as its content"),
        ({"messages": [user("a"), user("b")]}, "gemma3", "Row 2 .* roles must alternate"),
        ({"messages": [user("a"), assistant("b", weight=0), assistant("c")]}, "qwen3", "Row 2 .* same `weight`"),
        ({"messages": None}, "qwen3", "row 2 has nothing in `messages`"),
    ],
)
def test_a_row_that_would_not_train_as_written_is_refused(tmp_path, row, template, cause):
    rows = Dataset.from_dict({"messages": [json.dumps(CHAT), row["messages"] and json.dumps(row["messages"])]})
    with pytest.raises(InputError, match=cause):
        trainer_for(tmp_path, rows, tokenizer_for(template))


def test_class_labels_are_not_taken_for_token_labels(tmp_path):
    with pytest.raises(InputError, match="`labels` as a list of token ids"):
        trainer_for(tmp_path, [{"text": "Good film", "labels": 1}])


def test_evaluate_converts_the_rows_that_it_is_given(tmp_path):
    trainer = trainer_for(tmp_path, [{"messages": CHAT}])
    rows = [{"messages": CHAT}, {"conversations": SHARE_GPT}]
    clean, share_gpt = (trainer.evaluate(Dataset.from_list([row]))["eval_loss"] for row in rows)
    assert clean == share_gpt


def rows_of(*lengths, stream=False):
    """Each row has one token less than its length, and then gets the EOS token."""
    rows = Dataset.from_dict({"text": [words(ids[1:]) + " " for ids in token_lists(*lengths)]})
    return rows.to_iterable_dataset() if stream else rows


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("lengths", "options", "wanted"),
    [
        ((10, 1500), {}, [10, 1500]),
        ((10, 1500), {"max_length": 1024}, [10, 1024]),
        ((500, 500, 500), {"packing": True}, [1000, 500]),
        ((700, 1500, 700, 200), {"packing": True}, [1500, 1400, 200]),
        ((700, 1500), {"packing": True, "max_length": 800}, [800, 700]),
        ((1500, 100), {"packing": True, "packing_strategy": "wrapped"}, [1024, 576]),
    ],
)
def test_rows_are_cut_only_if_max_length_is_set(tmp_path, lengths, options, wanted, stream):
    rows = prepared(tmp_path, rows_of(*lengths, stream=stream), tokenizer(), **options)
    assert [len(input_ids) for input_ids, _ in rows] == wanted
    if "max_length" not in options:
        assert sum(labels.count(1) for _, labels in rows) == len(lengths)


@pytest.mark.parametrize("stream", [False, True])
def test_a_row_beyond_the_context_is_refused_by_its_number(tmp_path, stream):
    with pytest.raises(InputError, match=r"Row 2 .* has 65 tokens, .* context is 64.*`max_length`"):
        prepared(tmp_path, rows_of(64, 65, stream=stream), tokenizer(), context=64)
    assert len(prepared(tmp_path, rows_of(64, 65, stream=stream), tokenizer(), context=64, max_length=100)) == 2


def test_a_row_with_nothing_to_learn_is_left_out_and_counted(tmp_path, caplog):
    rows = [{"prompt": [user("a")], "completion": [assistant("b", weight=weight)]} for weight in (1, 0)]
    assert len(prepared(tmp_path, rows)) == 1
    assert "1 of 2 train rows have no token left to learn from. The first is row 2." in caplog.text


def test_several_processes_prepare_the_same_rows_and_other_columns_are_kept(tmp_path):
    rows = [{"messages": [user("x" * number), calling({"share": 0.3})], "id": number} for number in range(1, 7)]
    dataset = from_files([write(tmp_path / "a.jsonl", jsonl(rows))], Columns({}, sft_forms("text"), text_field="text"))
    alone = trainer_for(tmp_path, dataset).train_dataset
    assert list(alone.select_columns(["messages", "id"])) == rows
    packs = prepared(tmp_path, dataset.shuffle(seed=0), packing=True, dataset_num_proc=2)
    assert sorted(token for pack, _ in packs for token in pack) == sorted(
        token for ids in alone["input_ids"] for token in ids
    )


def test_a_second_launch_tokenizes_again_only_if_the_file_or_the_template_changed(tmp_path, monkeypatch):
    calls = []
    tokenize = RowTokenizer.__call__
    monkeypatch.setattr(RowTokenizer, "__call__", lambda *args: calls.append(1) or tokenize(*args))

    def launch(template, num_rows):
        calls.clear()
        path = write(tmp_path / "a.jsonl", jsonl([{"messages": CHAT}] * num_rows))
        rows = from_files([path], Columns({}, sft_forms("text"), text_field="text"))
        assert len(prepared(tmp_path, rows, tokenizer_for(template))) == num_rows
        return len(calls)

    assert [launch("qwen3", 2), launch("qwen3", 2), launch("qwen3", 3), launch("gemma3", 3)] == [2, 0, 3, 3]
