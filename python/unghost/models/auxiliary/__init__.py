"""Models that help and are not explained: SAM, BERT and a chat model that writes words."""
