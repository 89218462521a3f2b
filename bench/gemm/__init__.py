"""Dense and grouped GEMMs, beside peers on the same values."""
