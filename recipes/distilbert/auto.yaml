# The fastest DistilBERT that gives the source's label for 99.5% of sentences.
# sentences.tsv is model-written and model-labelled. The promise holds for text like the data, so use your own.
name: distilbert-auto
model:
  hf: distilbert/distilbert-base-uncased-finetuned-sst-2-english
axes:
  batch:    {min: 1, opt: 16, max: 64}
  sequence: {min: 1, opt: 48, max: 512}
data:
  calibration: sentences.tsv  # one file under both keys: each gets a different part
  validation: sentences.tsv
passes:
  quantize: auto
  quantize_tables: auto
validate:
  min_top1_agreement: 0.995
