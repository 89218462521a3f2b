"""Dense and grouped GEMMs, beside BF16 on the same values."""
