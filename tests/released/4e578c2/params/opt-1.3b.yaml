# The authors' settings. Their PCGU rate of 0.0003 applies to a sum of micro-batches, and ours to a
# mean, so it is multiplied by batch_size / 16.
preset: paper
model: facebook/opt-1.3b
output_dir: outputs/opt-1.3b
pcgu: {learning_rate: 0.0048, batch_size: 256, epochs: 5}
task_vectors: {learning_rate: 0.0002}
evaluation:
  fixed_strengths: {pcgu: 20, tv-14k: 0.6, tv-2k: 0.2}
