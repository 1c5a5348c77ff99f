task: capitals_text
dataset_path: json
dataset_kwargs:
  data_files:
    test: bench/lm_eval/capitals.jsonl
test_split: test
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer: The capital of {{country}} is"
output_type: generate_until
doc_to_target: "{{choices[answer]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 8
  do_sample: false
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
