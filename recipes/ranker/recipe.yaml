# A MovieLens ranker with each table in a precision of its own.
# `make demo` runs both steps:
#   python recipes/ranker/train.py
#   compile recipes/ranker/recipe.yaml
name: ranker
model:
  torch: model.py:build
  weights: generated/weights.safetensors  # written by train.py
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
passes:
  quantize_tables:
    default: int4  # film and history, which are nearly all of the size
    tables: {user: int8, genres: fp16}
  quantize: {weights: int8, skip: [bottom.0]}  # six inputs are too few to gain from it
validate:
  metric: auc
  max_metric_drop: 0.001
  min_cosine: 0.999
