"""The run's --out directory, how far the job has come, and what people see of that.

`Progress` counts steps and epochs, `StepLog` prints them, and `RunDirectory` writes the results.
"""

from .best import Best
from .finished_run import NOT_FACTS, RUN_HELP, earlier_facts, load_run, load_weights, read_run
from .predictions import add_output_arguments, class_lines
from .profiling import profiled
from .progress import Progress, one_cycle, scale_learning_rates
from .run_directory import RunDirectory, elect_writer, require_finite
from .step_log import StepLog
