"""The app of examples/hospitals, run in this process."""

import numpy as np

from examples.hospitals.hospitals import plain

from .federation import Federation, train
from .problems import flat

START = {"weight": np.zeros((1, 10)), "bias": np.zeros(1)}


def in_process(folder, rounds, **options):
    federation = Federation(plain.app, 4, {"data": str(folder)})
    return flat(train("numpy-client", federation, START, rounds, **options).final)
