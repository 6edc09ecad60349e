# DistilBERT for sentiment (SST-2), with int8 weights and activations.
# sentences.tsv is model-written and model-labelled. It shows that the engine agrees with its source;
# for a real accuracy figure, use your own data.
name: distilbert
model:
  hf: distilbert/distilbert-base-uncased-finetuned-sst-2-english
axes:
  batch:    {min: 1, opt: 16, max: 64}
  sequence: {min: 1, opt: 48, max: 512}
data:
  calibration: sentences.tsv  # one file under both keys: each gets a different part
  validation: sentences.tsv
passes:
  quantize: {weights: int8, activations: int8}
  quantize_tables: {default: int8}
validate:
  min_top1_agreement: 0.99
  max_kl: 0.002
  metric: accuracy
  max_metric_drop: 0.01
