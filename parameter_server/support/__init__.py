"""Mechanics that the examples share. The ideas are in the scripts one level up.

Each file imports only those above it in this list. A folder has the ones that it uses.

    runtime       Flags, the device, the store, seeds, and a mistake in one line.
    stopping      Stop signals, and loader workers that outlive them.
    reporting     Progress, metrics, and what people see.
    saving        The run's directory, its results and snapshot.pt.
    text          Large text files.
    data          A task's data, in batches.
    image_files   Find and decode images.
    vision        Image data sets, models and predictions.
    checkpoints   Read a sharded snapshot safely.
    rpc           Start, watch and end RPC.
    shards        A sharded table in a snapshot.
    image_job     The parameter servers' image classifier.
    language/     Tokens, layouts, sharded snapshots and export.
"""
