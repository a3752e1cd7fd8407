"""Whether a metric is better low or high, as its name tells."""

import re
from typing import Literal

_LOWER = (
    "loss logloss error err mse rmse mae mape smape msle rmsle nll bce crossentropy xent "
    "perplexity ppl deviance brier wer cer ece fid"
)
_HIGHER = (
    "accuracy acc auc auroc auprc aupr ap map f1 precision recall sensitivity specificity "
    "dice iou miou jaccard r2 mcc kappa concordance bleu rouge ndcg mrr psnr ssim reward"
)
# Beside one of these, a name is not the metric itself: "neg_log_loss", "accuracy_std".
_DERIVED = "neg negative std var variance gap drop diff delta scale"


def direction(name: str) -> Literal["min", "max"] | None:
    """The better direction of a metric such as "train/loss" or "valAcc". None if it is unknown."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    words = {*re.findall(r"[a-z]+", spaced), *re.findall(r"[a-z]+\d+", spaced)}
    if words.intersection(_DERIVED.split()):
        return None
    if "loss" in words:  # whatever it is made of, as in "dice_loss"
        return "min"
    is_lower, is_higher = (bool(words.intersection(known.split())) for known in (_LOWER, _HIGHER))
    if is_lower == is_higher:
        return None
    return "min" if is_lower else "max"
