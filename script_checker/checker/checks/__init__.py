"""The ten checks. Each is a function from the trials to a verdict."""

from . import (
    collectives,
    device,
    evaluation,
    learning,
    one_process,
    randomness,
    replicas,
    resume,
    samples,
    saving,
)

CHECKS = {
    "device": device.check,
    "collectives": collectives.check,
    "learning": learning.check,
    "replicas": replicas.check,
    "samples": samples.check,
    "randomness": randomness.check,
    "one_process": one_process.check,
    "evaluation": evaluation.check,
    "saving": saving.check,
    "resume": resume.check,
}
