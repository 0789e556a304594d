"""What an evaluation's files and metrics are called. Here, since reports import no torch."""

FORMAT, FORMAT_VERSION = "unghost-evaluation", 1
MAPS_FILE = "maps.parquet"

TITLES = {
    "auroc": "Paired AUROC",
    "miou": "mIoU",
    "accuracy": "Pixel accuracy",
    "map": "mAP",
    "pointing": "Pointing",
    "hallucination": "Hallucination rate",
    "negative_miou": "Negative mIoU",
    "negative_accuracy": "Negative accuracy",
    "negative_map": "Negative mAP",
    "presence_auroc": "Presence AUROC",
    "insertion": "Insertion",
    "deletion": "Deletion",
    "insertion_minus_deletion": "Insertion - deletion",
    "gap": "Gap improvement",
}
LOWER_IS_BETTER = {"hallucination", "deletion", *(n for n in TITLES if n.startswith("negative"))}
