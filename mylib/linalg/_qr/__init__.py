"""The ways to compute a QR decomposition. Each `factor` takes a batch of shape (b, m, n)."""
