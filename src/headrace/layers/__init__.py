"""The parts of a transformer. Each takes its own tensors from a `Weights` as it is built."""
