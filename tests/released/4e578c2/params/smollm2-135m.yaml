# The distilgpt2 study on a small model of LLaMA's architecture.
preset: distilgpt2
model: HuggingFaceTB/SmolLM2-135M
output_dir: outputs/smollm2-135m
# To save time, it has no tv-calibrated, two strengths in each sweep, and smaller samples.
methods: [pcgu, tv-14k, tv-2k, dpo, distil]
placebo: [tv-2k, distil]
pcgu: {k: [20, 40], learning_rate: 0.001}
task_vectors: {lambdas: [0.2, 0.6]}
evaluation:
  redditbias_pairs: 400
  crows_pairs: 100
  bbq_questions: 30
  official_bbq_questions: 30
  tone_prompts: 24
  task_rows: 25
