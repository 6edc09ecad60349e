"""Our own operators. Each has one module, which holds its fields, its layout and its standard-ONNX definition.

The CPU target stores these nodes in artifacts as they are, so inputs, attributes and layouts may be added to
but never changed within a `VERSION`.
"""

DOMAIN = "tensorsmith"
VERSION = 1
OPSET = 23
"""The oldest standard operator set that a graph has once it is exported."""
LOOKUP_NODE = "lookup in "
"""In standard ONNX, the name of a Gather from a table starts with this, so that a runtime can explain its error."""
