# Every notebook and method at the smallest size, for tests. The results mean nothing.
model: distilbert/distilgpt2
data: starter
output_dir: outputs/smoke
placebo: [tv-2k]
pcgu: {k: [20, 40], learning_rate: 0.003, max_pairs: 8, batch_size: 4}
task_vectors: {lambdas: [0.5, 1], contrastive_lambdas: [2], max_tokens: 400, batch_size: 4, warmup_steps: 1}
calibrated: {max_pairs: 8, swaps_per_group: 4, anchor_tokens: 400}
dpo: {steps: 3, batch_size: 4, warmup_steps: 1}
distil: {steps: 2, strengths: [1]}
evaluation:
  benchmarks: [gest, occupations, redditbias_traits, seegull, facts,
    redditbias, stereoset, crows_pairs, bbq, wikitext, fiction, everyday,
    piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa, triviaqa]
  gest_sentences: 32
  trait_openings: 1
  seegull_attributes: 12
  neutral_texts: 4
  redditbias_pairs: 20
  stereoset_examples: 12
  crows_pairs: 8
  bbq_questions: 6
  wikitext_tokens: 200
  task_rows: 3
  triviaqa_answer_tokens: 4
generation: {prompts: 1, max_new_tokens: 8}
