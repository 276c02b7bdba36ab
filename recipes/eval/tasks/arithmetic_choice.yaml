task: arithmetic_words_choice
dataset_path: json
dataset_kwargs:
  data_files: {test: ../../data/arithmetic_test.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}} Give only the number."
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
