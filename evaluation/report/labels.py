"""What the summary and the report call things."""

WINDOW_LABELS = {"all": "all steps", "early": "steps 0-2", "first": "step 0"}
BASELINE_LABELS = {"constant": "constant", "depth": "depth alone", "depth_with_length": "depth + length*"}
LOOKS_AHEAD = "* Uses the episode's final length, so it is a warning line, not an estimator."

# An indented label belongs to the one above it.
METRIC_LABELS = {
    "auroc": "AUROC pooled",
    "auroc_between_task": "AUROC between tasks",
    "auroc_within_task": "AUROC within a task",
    "auroc_depth_matched": "AUROC depth-matched",
    "brier": "Brier score",
    "brier_reliability": "  reliability",
    "brier_resolution": "  resolution",
    "brier_uncertainty": "  uncertainty",
    "brier_within_bins": "  within bins",
    "brier_skill": "Brier skill",
    "log_loss": "Log loss",
    "ece": "ECE",
    "ece_if_calibrated": "  if calibrated",
    "smooth_ece": "Smooth ECE",
    "mean_confidence": "Mean confidence",
    "step_success": "  success of steps",
    "overconfidence": "  overconfidence",
    "aurc": "Risk-coverage area",
    "top10_success": "Top-10% success",
    "top10_lift": "  lift",
    "top25_success": "Top-25% success",
    "top25_lift": "  lift",
    "triage_success": "Success, top half of tasks",
    "etcu": "ETCU, averaged",
    "etcu_0.1": "  at 0.1",
    "etcu_0.5": "  at 0.5",
    "etcu_0.9": "  at 0.9",
    "unreadable": "Unreadable",
}
