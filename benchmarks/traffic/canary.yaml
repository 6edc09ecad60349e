# The ranker as a canary that can be broken from outside: it reads most rows of its tables from their files.
# It is lossless and the stable ranker is not, so their answers can be told apart.
name: ranker
model:
  torch: ../../recipes/ranker/model.py:build
  weights: ../../recipes/ranker/generated/weights.safetensors
inputs:
  user:          {dtype: int64, shape: [batch]}
  film:          {dtype: int64, shape: [batch]}
  genres:        {dtype: int64, shape: [genre_ids]}
  genre_offsets: {dtype: int64, shape: [batch]}
  history:       {dtype: int64, shape: [batch, items]}
  dense:         {dtype: float32, shape: [batch, 6]}
passes:
  place_tables: {memory: 512KiB}
