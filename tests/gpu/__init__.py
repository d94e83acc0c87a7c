"""These tests need a real GPU and a CUDA build of PyTorch, and are skipped elsewhere, also in CI."""
