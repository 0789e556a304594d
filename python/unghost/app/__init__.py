"""`unghost app`: a local page to try prompts and to question a chat model."""
