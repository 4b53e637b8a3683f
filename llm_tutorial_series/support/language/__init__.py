"""What the language-model lessons need around their model and their training loop.

That is the model's files, tokens, the layout of the ranks, sharded snapshots and the export.
"""

from .export import export_model, exported_model
from .gradient_norm import norm_over_all_ranks
from .layouts import Layout, check_layout
from .llama_config import PRESETS
from .memory_plan import fit_in_memory, print_memory_plan
from .model_source import fill_weights, open_model, read_model
from .sequences import Batch, Sequences, load_text
from .sharded_snapshots import ShardedSnapshots, claim_shared_directory
from .token_log import TokenLog, TokenProgress
