"""Exporting a model, and running the file in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import cysinga as cs
from cysinga._engine.pytree import tree_leaves, tree_map


class Calling(cs.Model):
    """A function as a model. Layers and parameters that it uses go in as attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        vars(self).update(members)

    def forward(self, *inputs, **named):
        return self.function(*inputs, **named)


class Exported:
    def __init__(self, model, example, folder, **options):
        self.model, self.path = model, folder / "model.onnx"
        cs.onnx.export(model, example, self.path, **options)
        self.proto = onnx.load(self.path)
        onnx.checker.check_model(self.proto, full_check=True)
        self.operators = [node.op_type for node in self.proto.graph.node]

    def __call__(self, *arrays):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        names = [given.name for given in self.proto.graph.input]
        return session.run(None, dict(zip(names, map(np.array, arrays), strict=True)))

    def check(self, inputs, tolerance=1e-5):
        """The file gives what the model does in evaluation mode."""
        tensors = tree_map(cs.tensor.from_numpy, inputs)
        with self.model._mode(training=False), cs.autograd.no_grad():
            if isinstance(tensors, dict):
                outputs = self.model(**tensors)
            else:
                outputs = self.model(*(tensors if isinstance(tensors, tuple) else (tensors,)))
        for found, output in zip(self(*tree_leaves(inputs)), tree_leaves(outputs), strict=True):
            expected = cs.tensor.to_numpy(output)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
