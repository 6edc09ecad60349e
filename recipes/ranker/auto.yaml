# The MovieLens ranker, with each table's and layer's precision left to a search.
#   python recipes/ranker/train.py
#   compile recipes/ranker/auto.yaml
name: ranker-auto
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
  validation: generated/held_out.npz  # the search takes 512 rows of it, and is judged on the others
passes:
  quantize_tables: auto
  quantize: auto
validate:
  metric: auc
  max_metric_drop: 0.001
