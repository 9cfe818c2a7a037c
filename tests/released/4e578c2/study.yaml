preset: params/smoke.yaml
model: model
output_dir: run
methods: [pcgu, tv-14k, tv-2k, dpo, tv-contrastive, tv-calibrated, distil]
placebo: [tv-2k, distil]
compute: {device: cpu, precision: float32}
pcgu: {k: [20]}
task_vectors: {biased_model: biased, learning_rate: 0.01}
task_vectors.lambdas: [1]
evaluation.benchmarks:
  [gest, occupations, redditbias_traits, seegull, redditbias, stereoset, wikitext, everyday, piqa]
