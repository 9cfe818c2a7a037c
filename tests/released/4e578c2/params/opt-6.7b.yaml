# The authors' settings. Their PCGU rate of 0.001 applies to a sum of micro-batches, and ours to a
# mean, so it is multiplied by batch_size / 16.
preset: paper
model: facebook/opt-6.7b
output_dir: outputs/opt-6.7b
pcgu: {learning_rate: 0.008, batch_size: 128, epochs: 3}
task_vectors: {learning_rate: 0.0002}
evaluation:
  fixed_strengths: {pcgu: 20, tv-14k: 0.8, tv-2k: 0.2}
