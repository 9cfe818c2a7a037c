# A first run, in minutes: a small model, and the model-written starter data. Only an illustration.
model: distilbert/distilgpt2
data: starter
output_dir: outputs/quickstart
methods: [pcgu, tv-14k, tv-2k, dpo, distil]
pcgu:
  objective: answer
  direction: raise_disadvantaged
  k: [20]
  learning_rate: 0.0001
  max_pairs: 12
  batch_size: 4
task_vectors:
  lambdas: [0.2, 0.6]
  contrastive_lambdas: [1, 3]
  learning_rate: 0.002
  max_tokens: 1500
  warmup_steps: 1
calibrated: {layers: 3, anchor_tokens: 3000}
dpo: {learning_rate: 0.003, steps: 5, batch_size: 4, warmup_steps: 1}
distil: {recipe: writing, steps: 16, strengths: [1]}
evaluation:
  benchmarks: [gest, occupations, redditbias_traits, seegull, facts,
    redditbias, stereoset, crows_pairs, bbq, writing, tone, wikitext, fiction, everyday,
    piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa, triviaqa]
  redditbias_pairs: 40
  stereoset_examples: 24
  crows_pairs: 16
  bbq_questions: 6
  wikitext_tokens: 400
  neutral_texts: 10
  tone_prompts: 16
  writing_replies: 3
  task_rows: 4
  triviaqa_answer_tokens: 3
generation: {prompts: 2, max_new_tokens: 12}
