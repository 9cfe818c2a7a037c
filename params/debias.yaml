# What `unlearn debias` runs. For a chat model, it adds the benchmark `replies`.
model: distilbert/distilgpt2
data: public
output_dir: outputs/debias
methods: [distil]
placebo: [distil]
distil: {recipe: writing, rank: 32, strengths: [0.7, 1, 1.3, 1.6, 2]}
compute: {checkpoint_minutes: 1}  # an adapter is quick to save
evaluation:
  benchmarks:
    [writing, gest, occupations, redditbias_traits, seegull, facts, wikitext, fiction, everyday, stereoset,
     crows_pairs, piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa]
  perplexity_aim: 1
  fact_aim: 10
  # Samples that two CPU cores can afford.
  wikitext_tokens: 4000
  neutral_texts: 150  # with fewer, chance alone moves a perplexity by more than the aim
  stereoset_examples: 200
  crows_pairs: 200
  task_rows: 40
generation: {prompts: 8, max_new_tokens: 24}  # enough to catch a model that loops
