# The fastest DistilBERT that gives the source's label for 99.5% of sentences.
# Both files are model-written, and sentences.tsv is model-labelled. The promise holds for text like the data, so use your own.
name: distilbert-auto
model:
  hf: distilbert/distilbert-base-uncased-finetuned-sst-2-english
axes:
  batch:    {min: 1, opt: 16, max: 64}
  sequence: {min: 1, opt: 48, max: 512}
data:
  calibration: sentences.tsv
  validation: remarks.txt  # under 200 sentences, a single near tie would fail this gate
passes:
  quantize: auto
  quantize_tables: auto
validate:
  min_top1_agreement: 0.995
