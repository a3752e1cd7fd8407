"""Which way a metric is better, by its name."""

import pytest

from flwr_scaffold._core.direction import direction

NAMES = {
    "min": "loss train/loss evaluate/loss train_loss valLoss Loss/val dice_loss loss_dice "
    "central/RMSE mean_squared_error top5_err federated/perplexity sparse_categorical_crossentropy",
    "max": "accuracy central/accuracy valAcc eval-acc acc1 top1_acc Acc@5 roc_auc valAUC f1 "
    "macroF1 f1_score federated/r2 mAP mIoU val_mAP50 recall/3 rougeL",
    None: "score epsilon num-examples glossary access f2x neg_log_loss accuracy_std loss_scale "
    "error_recall scaffold/control-norm",
}


@pytest.mark.parametrize("expected", NAMES)
def test_the_usual_names_are_known_and_no_others(expected):
    names = NAMES[expected].split()
    assert {name: direction(name) for name in names} == dict.fromkeys(names, expected)
