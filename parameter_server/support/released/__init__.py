"""Modules that an earlier release had, so that scripts copied from it still run. Skip them when reading.

Each is imported as `support.NAME`, and passes on to the file that does its job now.
"""
