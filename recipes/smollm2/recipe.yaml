# SmolLM2-135M-Instruct with int4 weights, calibrated on text that the model writes itself.
#   tensorsmith generate build/smollm2 --chat "Why is the sky blue?"
name: smollm2
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  calibration: generated  # or a .txt of the text that you will serve
passes:
  quantize: {weights: int4}
  page_kv: {block_size: 16, dtype: fp16, memory: 1GiB}
validate:
  max_kl: 0.15
  min_top1_agreement: 0.75
