"""The ways to compute a QR decomposition. Each takes a batch of shape (b, m, n)."""
