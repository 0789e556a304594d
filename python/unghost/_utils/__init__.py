"""What any program needs. Nothing here knows of models, images or maps."""
