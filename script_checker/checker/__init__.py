"""The checker's three parts.

`trial` launches the script, `watcher` runs inside its processes and writes records, and `checks`
reads them. `plan` says which trials there are, and `scratch` keeps them from the user's files.
"""
