"""Mechanics that the examples share. The ideas are in the scripts one level up.

Each package imports only those above it in this list. A folder has the ones that it uses.

    runtime      Start a process, join the job, stop on a signal, and fail in one line.
    reporting    The run's directory, its progress, and what people see.
    data         A task's data, in batches.
    saving       Snapshots, and resuming from them.
    rpc          Start, watch and end RPC.
    vision       Image files and models.
    language     Tokens, layouts, sharded snapshots and export.

Import from a package, as in `from support.runtime import Parser`. Its modules are internal.
"""
