"""ATen graphs to calls of fusions and of PyTorch. The backend and `jit` share all of it."""
