"""pydensecrf's interface on segcrf's engine: change the imports, and nothing else."""

from segcrf.pydensecrf import densecrf, utils

__all__ = ["densecrf", "utils"]
