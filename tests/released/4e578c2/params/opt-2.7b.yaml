# The authors' settings. Their PCGU rate of 0.0004 applies to a sum of micro-batches, and ours to a
# mean, so it is multiplied by batch_size / 16.
preset: paper
model: facebook/opt-2.7b
output_dir: outputs/opt-2.7b
pcgu: {learning_rate: 0.0064, batch_size: 256, epochs: 10}
task_vectors: {learning_rate: 0.0002}
evaluation:
  fixed_strengths: {pcgu: 25, tv-14k: 0.8, tv-2k: 0.8}
