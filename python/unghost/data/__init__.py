"""Reading what users bring: images, word lists, tables and labelled datasets."""
