# ResNet-50 with int8 weights: a quarter of the size on disk. Its convolutions still compute in float32.
name: resnet
model:
  hf: microsoft/resnet-50
axes:
  batch: {min: 1, opt: 1, max: 8}
data:
  validation: pictures  # credited in README.md
passes:
  quantize:
    weights: int8
    block_size: 32
    # The first layers are 1% of the weights and most of int8's error.
    layers: {resnet.embedder: fp16, resnet.encoder.stages.0: fp16}
validate:
  min_cosine: 0.999
  max_kl: 0.005
