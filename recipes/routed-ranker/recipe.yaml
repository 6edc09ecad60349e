# The MovieLens ranker of ../ranker, with four low-rank heads and a router that picks one for each row.
#   python recipes/routed-ranker/train.py
#   compile recipes/routed-ranker/recipe.yaml
name: routed-ranker
model:
  torch: ../ranker/model.py:build
  weights: ../ranker/generated/weights.safetensors
inputs:
  user:          {dtype: int64, shape: [batch]}
  film:          {dtype: int64, shape: [batch]}
  genres:        {dtype: int64, shape: [genre_ids]}
  genre_offsets: {dtype: int64, shape: [batch]}
  history:       {dtype: int64, shape: [batch, items]}
  dense:         {dtype: float32, shape: [batch, 6]}
axes:
  batch:     {min: 1, opt: 256, max: 4096}
  genre_ids: {min: 1, opt: 700, max: 16384}
  items:     {min: 1, opt: 20, max: 100}
data:
  validation: generated/held_out.npz
adapters:
  lora:  # written by train.py, in the order of the router's logits
    head_0: generated/head_0
    head_1: generated/head_1
    head_2: generated/head_2
    head_3: generated/head_3
  layers: [top.3]  # each layer that may take an adapter costs a node
  max_rank: 8
  router: {torch: router.py:build, weights: generated/router.safetensors}
passes:
  quantize_tables:
    default: int4
    tables: {user: int8, genres: fp16}
  quantize: {weights: int8, skip: [bottom.0]}
validate:
  metric: auc
  max_metric_drop: 0.001
  min_cosine: 0.999
