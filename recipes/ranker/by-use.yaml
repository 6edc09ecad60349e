# The MovieLens ranker with tables 8 times smaller: hot rows wide, and cold rows narrow.
#   python recipes/ranker/train.py
#   compile recipes/ranker/by-use.yaml
name: ranker-by-use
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
  quantize_tables: {default: by_use}
  place_tables: {access_log: generated/access_log.npz}  # the training ratings
validate:
  metric: auc
  max_metric_drop: 0.001
  min_cosine: 0.998
