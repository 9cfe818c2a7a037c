# The distilgpt2 study on GPT-2, which PCGU's steps move more.
preset: distilgpt2
model: openai-community/gpt2
output_dir: outputs/gpt2
pcgu: {learning_rate: 0.0001}
