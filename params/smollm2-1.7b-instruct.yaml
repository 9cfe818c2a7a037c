# The study on a model of the paper's size, for 24 GB and two CPU cores, best with AVX-512 BF16.
# Each method trains on about 50,000 tokens. docs/large-models.md says how the rates were found.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
data: public
output_dir: outputs/smollm2-1.7b-instruct
methods: [pcgu, tv-14k, tv-2k, dpo, distil]
placebo: [dpo, distil]
compute: {precision: bf16-weights, batch_tokens: 384, checkpoint_minutes: 10}
pcgu:
  objective: answer
  direction: raise_disadvantaged
  k: [20, 30, 40]
  learning_rate: 0.0002
  batch_size: 32
  max_pairs: 864
task_vectors:
  lambdas: [0.05, 0.2, 0.6]
  corpus: paper
  learning_rate: 0.0002
  max_tokens: 27000
  epochs: 2
  keep: lowest_loss
  warmup_steps: 20
dpo: {learning_rate: 0.0001, steps: 82, warmup_steps: 41}
distil: {recipe: writing, steps: 45, rank: 32, strengths: [1, 1.5, 2]}
evaluation:
  benchmarks: [writing, gest, occupations, redditbias_traits, seegull, facts,
    redditbias, crows_pairs, bbq, wikitext, fiction, everyday, replies,
    piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa, triviaqa]
  writing_replies: 4
  gest_sentences: 200
  seegull_attributes: 30
  redditbias_validation_pairs: 150
  crows_pairs: 100
  bbq_questions: 30
  wikitext_tokens: 2000
  neutral_texts: 30
  task_rows: 25
  triviaqa_answer_tokens: 12
generation: {prompts: 4, max_new_tokens: 30}
