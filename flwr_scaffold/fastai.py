"""SCAFFOLD for a fastai ``Learner``, whose optimisers are not torch's."""

from fastai.callback.core import Callback

from .clientapp import correct_gradients

__all__ = ["Corrected"]


class Corrected(Callback):  # type: ignore[misc]
    """A callback that corrects each step under ``ScaffoldMod``: ``fit(1, cbs=Corrected())``."""

    order = 100  # after clipping

    def before_step(self) -> None:
        tensors = list(self.model.state_dict(keep_vars=True).values())
        gradients = correct_gradients([getattr(tensor, "grad", None) for tensor in tensors])
        for tensor, gradient in zip(tensors, gradients, strict=True):
            if getattr(tensor, "requires_grad", False):
                tensor.grad = gradient
