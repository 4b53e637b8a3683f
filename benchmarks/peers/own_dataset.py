"""Lesson 3 with one change: an ordinary Dataset in place of the images held in memory."""

from argparse import Namespace
from unittest import mock

import multigpu_torchrun as lesson
from common import FACTS, ordinary_datasets

import task
from support.data import Data


def load_data(args: Namespace) -> Data:
    return Data(*ordinary_datasets(args), facts=FACTS)


if __name__ == "__main__":
    parser = lesson.arguments()
    parser.add_argument("--light", action="store_true")
    mock.patch.object(task, "load_data", load_data).start()
    lesson.main(parser.parse())
