"""A task's `Data`, shuffled and loaded in batches that are the same at any world size.

It also reads CSV columns and .npz arrays, and recognises a Dataset again when a job resumes.
"""

from .arrays import read_arrays
from .columns import read_columns
from .fingerprint import difference, of_checksum
from .loading import load_batch, load_batches
from .shuffle import require_a_full_batch, shuffled_batches
from .sources import remember
from .summary import listed, say_classes
from .task_data import Data
from .task_results import (
    PerSample,
    add_up,
    check_model,
    check_optimizer,
    join_samples,
    losses_and_counts,
)
