"""A decoder's tensors in Triton: those of Triton's vLLM backend that we honour, and token ids."""

from tensorsmith.signature import TensorSpec

TEXT, IDS = "text_input", "input_ids"
STREAM, SAMPLING, EXCLUDE_INPUT = "stream", "sampling_parameters", "exclude_input_in_output"
TEXT_OUTPUT = "text_output"

ON_REQUEST = (
    TensorSpec("finish_reason", "object", ("completions",)),
    TensorSpec("num_input_tokens", "uint32", (1,)),
    TensorSpec("num_output_tokens", "uint32", ("completions",)),
    TensorSpec("token_ids", "int64", ("tokens",)),
)
"""Each is given if the input `return_NAME` is true."""

INPUTS = (
    TensorSpec(TEXT, "object", (1,)),
    TensorSpec(IDS, "int64", ("tokens",)),
    TensorSpec(STREAM, "bool", (1,)),
    TensorSpec(SAMPLING, "object", (1,)),
    TensorSpec(EXCLUDE_INPUT, "bool", (1,)),
    *(TensorSpec(f"return_{spec.name}", "bool", (1,)) for spec in ON_REQUEST),
)
OUTPUTS = (TensorSpec(TEXT_OUTPUT, "object", ("completions",)), *ON_REQUEST)
