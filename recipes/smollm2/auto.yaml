# The fastest SmolLM2-135M-Instruct whose KL divergence from the source is at most 0.06.
# For the truest at a given size instead, add under passes:  auto: {goal: truest, max_size: 103.7MB}
name: smollm2-auto
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  calibration: generated  # its own text is easier than other text, so name a .txt of what you will serve
passes:
  quantize: auto
validate:
  max_kl: 0.06
