# Measured with this file on a CPU, in bf16.
model_name: ibm-granite/granite-3.1-1b-a400m-instruct
include_path: tasks
apply_chat_template: true
tasks:
  - name: arithmetic_words
    metrics:
      - {name: "exact_match,last-number", value: 0.875}
  - name: arithmetic_words_choice
    metrics:
      - {name: "acc,none", value: 0.5625}
