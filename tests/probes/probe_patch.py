"""Run a few lines before the script, to give it an unusual machine or to watch a call."""


def install(code):
    exec(code, {})
