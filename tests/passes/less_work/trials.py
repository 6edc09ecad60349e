"""One exported model with many outputs, from which a test takes those that it wants."""

import numpy as np

from tensorsmith.dialect.standard import lower
from tensorsmith.graph.checking import prune
from tensorsmith.passes.fuse import Fuse
from tensorsmith.passes.fuse.editor import place
from tensorsmith.passes.recognise import Recognise
from tensorsmith.targets.cpu import adapted, is_native, programs
from tests.graphs import run_standard
from tests.runtime.kernels.native import open_native
from tests.sources import open_folder, write_model


class Exported:
    def __init__(self, folder, inputs, init, forward, top=""):
        self.source = open_folder(write_model(folder, inputs, init, forward, top=top))
        self.whole = Fuse(from_onnx=False)(Recognise(from_onnx=False)(self.source.export()).model).model

    def giving(self, *names):
        model = self.whole.clone()
        model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in names]
        prune(model)
        return model

    def assert_equal_to_pytorch(self, model, *batches):
        """By the standard definitions, and on the native kernels."""
        run, standard = on_kernels(model), open_native(lower(model))
        for batch in batches:
            expected = self.source.run(batch)
            for found in (standard(batch), run(batch)):
                for name, array in found.items():
                    np.testing.assert_allclose(array, expected[name], 1e-4, 3e-5, err_msg=name, strict=True)


def on_kernels(model):
    lowered = lower(adapted.fold(model), keep=is_native)
    programs.join(lowered)
    return open_native(lowered)


def rows_through(model, batch):
    """How many rows each linear layer and table takes, by its name."""
    model, names = model.clone(), []
    model.graph.outputs.clear()
    for node in model.graph:
        if node.op_type in ("Linear", "EmbeddingBag"):
            names += [place(node)] * len(node.outputs)
            model.graph.outputs.extend(node.outputs)
    sizes = [int(np.prod(array.shape[:-1])) for array in run_standard(model, batch).values()]
    return {part: size for name, size in zip(names, sizes, strict=True) for part in name.split(" + ")}
