import os

os.environ.setdefault("KERAS_BACKEND", "torch")  # "tensorflow" and "jax" work as well
