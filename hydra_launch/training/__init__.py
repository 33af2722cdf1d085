"""What runs inside a rank, and the only part that user code touches."""
