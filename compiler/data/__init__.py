"""Calibration and validation data: files as people save them, read into batches that fit a model."""

from tensorsmith.compiler.data.arrays import read_arrays
from tensorsmith.compiler.data.loading import Dataset, load_dataset, load_datasets

__all__ = ["Dataset", "load_dataset", "load_datasets", "read_arrays"]
