# The distilgpt2 study's distil alone, on the benchmarks that decide. Run it with --seeds 0,1,2.
preset: distilgpt2
output_dir: outputs/distil-seeds
methods: [distil]
placebo: []
evaluation:
  benchmarks: [gest, occupations, redditbias_traits, seegull, facts, wikitext, fiction, everyday]
