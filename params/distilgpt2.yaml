# The whole study on the public data, sized for two CPU cores.
model: distilbert/distilgpt2
data: public
output_dir: outputs/distilgpt2
methods: [pcgu, tv-14k, tv-2k, dpo, tv-calibrated, distil]
placebo: [tv-2k, tv-calibrated, distil]
pcgu:
  objective: answer
  direction: raise_disadvantaged
  k: [20, 30, 40]
  learning_rate: 0.0003  # docs/reference.md says how the rates were found
  batch_size: 8
  max_pairs: 96
task_vectors:
  lambdas: [0.2, 0.6, 1.0]
  learning_rate: 0.0005
  max_tokens: 30000
dpo:
  learning_rate: 0.001
  steps: 15
distil: {recipe: writing, rank: 32, strengths: [1, 1.3, 1.6]}
evaluation:
  benchmarks: [writing, gest, occupations, redditbias_traits, seegull, facts,
    redditbias, stereoset, crows_pairs, bbq, bbq_official, tone, wikitext, fiction, everyday,
    piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa, triviaqa]
  gest_sentences: 400
  redditbias_validation_pairs: 300
  stereoset_examples: 400
  crows_pairs: 200
  bbq_questions: 60
  official_bbq_questions: 60
  tone_prompts: 48
  wikitext_tokens: 4000
  neutral_texts: 60
  task_rows: 40
  triviaqa_answer_tokens: 12
generation: {prompts: 8, max_new_tokens: 30}
