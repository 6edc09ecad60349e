"""Reads a shipped config with Triton's own schema, and holds it to the rules that Triton's server adds to that."""

import math

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema


def read_config(model):
    config = text_format.Parse((model / "config.pbtxt").read_bytes().decode("ascii"), schema.ModelConfig())
    assert config.name == model.name
    platforms = {"python": "", "onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
    assert config.platform == platforms[config.backend]
    assert config.input and config.output and config.max_batch_size >= 0
    assert config.max_batch_size or not config.HasField("dynamic_batching")
    for tensor in (*config.input, *config.output):
        assert tensor.name and tensor.data_type != schema.TYPE_INVALID
        assert tensor.dims and all(size > 0 or size == -1 for size in tensor.dims)
        if tensor.HasField("reshape"):
            assert config.max_batch_size or tensor.reshape.shape
            assert math.prod(tensor.dims) == math.prod(tensor.reshape.shape)
    return config


def client_shapes(config):
    rows = [-1] * bool(config.max_batch_size)
    return {each.name: [*rows, *each.dims] for each in (*config.input, *config.output)}


def engine_shapes(config):
    """What one of Triton's own backends expects the engine to declare."""
    rows = [-1] * bool(config.max_batch_size)
    return {
        each.name: [*rows, *(each.reshape.shape if each.HasField("reshape") else each.dims)]
        for each in (*config.input, *config.output)
    }


def kind(config):
    (group,) = config.instance_group
    return schema.ModelInstanceGroup.Kind.Name(group.kind)
