# The authors' settings. Their PCGU rate of 0.0002 applies to a sum of micro-batches, and ours to a
# mean, so it is multiplied by batch_size / 16.
preset: paper
model: meta-llama/Llama-2-7b-hf
output_dir: outputs/llama-2-7b
pcgu: {learning_rate: 0.0064, batch_size: 512, epochs: 3}
task_vectors: {learning_rate: 0.0005}
evaluation:
  fixed_strengths: {pcgu: 30, tv-14k: 0.6, tv-2k: 0.6}
