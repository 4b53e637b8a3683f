"""What the language-model lessons need around their model and their training loop.

That is the model's files, tokens, the layout of the ranks, sharded snapshots and the export.
"""

from .architecture import Architecture, Sparsity
from .data_paths import Paths
from .export import export_model, exported_model
from .first_values import initialise
from .gradient_norm import norm_over_all_ranks
from .layouts import Dimension, Layout, check_layout, stage_layers
from .llama_config import PRESETS
from .loading import load_text, tokenise_only
from .main_memory import require_memory
from .memory_plan import fit_in_memory, print_memory_plan
from .mixture import Mixture
from .model_source import fetch_model, open_config, read_model
from .probes import is_cross_entropy
from .sequences import Batch
from .sharded_snapshots import ShardedSnapshots, claim_shared_directory
from .throughput import note_waste
from .token_log import TokenLog, TokenProgress
