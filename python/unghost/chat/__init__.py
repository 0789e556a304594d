"""Did a chat model see what it said? A grounding score and a map for each phrase of its answer."""
