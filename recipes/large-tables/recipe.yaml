# Tables larger than the memory that they are served in.
#   python recipes/large-tables/make.py --size 16GiB
# writes the model, its log and a copy of this recipe with a budget for that size to generated/, and compiles it.
name: large-tables
model:
  torch: model.py:build
  weights: generated/weights.safetensors
inputs:
  user:    {dtype: int64, shape: [batch]}
  item:    {dtype: int64, shape: [batch]}
  history: {dtype: int64, shape: [batch, items]}
  dense:   {dtype: float32, shape: [batch, 8]}
axes:
  batch: {min: 1, opt: 256, max: 4096}
  items: {min: 1, opt: 20, max: 100}
data:
  validation: generated/validation.npz
passes:
  place_tables:
    access_log: generated/log
    memory: 32MiB  # an eighth of the default size
