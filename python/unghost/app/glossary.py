"""What the page says beside each choice, for someone who has read no paper."""

METHODS = {
    "densecam": "How well each spot matches the words, with a closer look at parts of the photo. "
    "Start here.",
    "cam": "How well each spot of the model's last layer matches the words. Coarser.",
    "gradcam": "Where the features are that would raise the match.",
    "legrad": "Where more of the model's attention would raise the match.",
    "chefercam": "The attention that helps the match, followed through every layer. Slow.",
    "attentioncam": "The attention that helps the match, in the last layer alone.",
    "daam": "Where Stable Diffusion attends to the words as it takes noise out of the photo.",
}
SCALES = {
    "calibrated": "Bright only if the model sees the thing. What is absent stays dark.",
    "minmax": "Every map is stretched to full brightness, even for what is absent.",
    "raw": "The method's own numbers, not rescaled. Compare them within one method only.",
}
CHAT_METHODS = {
    "probe": "Asks the model whether each thing is there, and maps what its reply rests on. "
    "The others are baselines.",
    "ask": "Only the model's yes or no. No map.",
    "probability": "How likely the model was to say those words. No map.",
    "lens": "Reads each spot of the photo as if it were the model's next word.",
    "tam": "Like lens, less what the words before the phrase explain.",
}
