"""Everything that touches TensorRT or a GPU. Only `compat` looks at TensorRT's version."""
