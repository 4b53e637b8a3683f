"""Start a process, join the job, stop on a signal, and fail in one line.

It also has what every other package needs: printing from rank 0, and safe reading and writing.
"""

from . import process
from .checksums import checksum_files
from .cli import (
    SAMPLE_DATA,
    Once,
    Parser,
    count,
    fraction,
    non_negative,
    number,
    positive,
    up_to,
    whole,
)
from .collectives import gather, on_every_rank, once_per_node, require_same
from .devices import (
    CPU,
    accelerator,
    announce,
    default_processes,
    device_type,
    local_device,
    require_no_unusable_accelerator,
    single_device,
)
from .errors import UsageError, one_line_errors
from .files import (
    Damaged,
    claim,
    is_json_with,
    load_tensors,
    not_ours,
    replacing,
    replacing_result,
    save_tensors,
    save_weights,
    write_atomically,
)
from .launchers import refuse_copies, torchrun_layout
from .limits import require_memory, require_room_for
from .network import network_id
from .printing import Percent, is_rank_zero, note, say, with_progress
from .process import seed_from
from .rendezvous import restart_safe_store, start_group_of_one, wait_until
from .settings import recorded
from .stopping import StopVote
from .tensors import flatten, map_tensors, on_cpu, unflatten
from .text_files import TextFile, read_text
from .watchdog import feed_watchdog, watchdog
from .workers import in_workers
