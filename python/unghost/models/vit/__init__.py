"""CLIP and SigLIP: vision transformers, described over the weights that their library holds."""
