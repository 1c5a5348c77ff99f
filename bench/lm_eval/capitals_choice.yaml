task: capitals_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: bench/lm_eval/capitals.jsonl
test_split: test
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer:"
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
