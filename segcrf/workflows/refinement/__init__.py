"""The CRF on another model's scores: `segcrf.refine`, and the `refine` and `tune` commands."""
