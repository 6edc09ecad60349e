# SmolLM2-135M-Instruct in int8, with two adapters that each request chooses between. Run train.py first.
#   tensorsmith generate build/smollm2-adapters --chat --adapter pirate "What is the capital of Spain?"
name: smollm2-adapters
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  lora:
    pirate: generated/pirate
    json: generated/json
passes:
  quantize: {weights: int8}
validate:
  max_kl: 0.03
