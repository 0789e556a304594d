"""`unghost app`: a local page that compares methods, with and without OSP."""
