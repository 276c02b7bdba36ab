# NOT RUN by this project. The expected value, and the settings that it needs, are those of vLLM's accuracy gate:
# github.com/vllm-project/vllm, commit c25660aa, .buildkite/lm-eval-harness/configs/Qwen3-235B-A22B-Instruct-2507-FP8.yaml
model_name: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
kv_cache_dtype: fp8
max_model_len: 40960
apply_chat_template: true
fewshot_as_multiturn: true
num_fewshot: 5
limit: 250
gen_kwargs: {temperature: 0, top_p: 1, top_k: 0, max_gen_toks: 5632, until: ["<|ENDANSWER|>"]}
tasks:
  - name: mmlu_pro
    metrics:
      - {name: "exact_match,custom-extract", value: 0.82}
