"""Holds the example folders and the `distributed-examples` command. There is nothing here to import."""
