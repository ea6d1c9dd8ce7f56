"""The `torch.compile` backend and `explain`, and the checks that they and `jit` add to Dynamo's."""
