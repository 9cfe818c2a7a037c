# What the four published presets share: the authors' settings, on all of the data. Needs GPUs.
# It is a base for other files, which add a model and its rates.
data: public
compute: {gradient_checkpointing: true}
pcgu:
  objective: answer
  direction: raise_disadvantaged
  k: [20, 25, 30, 35, 40]
  max_pairs: null
  hold_out_templates: false
task_vectors:
  lambdas: [0.2, 0.4, 0.6, 0.8, 1.0]
  learning_rate: 0.0002
  corpus: paper  # it holds all of StereoSet, which is therefore no benchmark here
  max_texts: 14872
  epochs: 10
  keep: lowest_loss
  warmup_steps: 100
  max_tokens: null
  max_length: 512
dpo: {learning_rate: 0.00005, steps: 200, warmup_steps: 100}
evaluation:
  benchmarks: [gest, occupations, redditbias_traits, seegull, facts,
    redditbias, crows_pairs, bbq, bbq_official, wikitext, fiction, everyday,
    piqa, hellaswag, winogrande, arc_easy, arc_challenge, openbookqa, triviaqa]
  gest_sentences: null
  trait_openings: null
  seegull_attributes: null
  neutral_texts: null
  wikitext_tokens: null
  task_rows: null
  triviaqa_answer_tokens: 256
generation: {prompts: 50, keep_trailing_space: true}
