task: arithmetic_words
dataset_path: json
dataset_kwargs:
  data_files: {test: ../../data/arithmetic_test.jsonl}
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["Question:"], do_sample: false, max_gen_toks: 96}
filter_list:
  - name: last-number
    filter:
      - {function: regex, regex_pattern: '(\d+)', group_select: -1}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
