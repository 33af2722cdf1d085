"""Logic alone: no other process and no root."""
