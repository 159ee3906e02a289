"""What came out: result records, their file, and the views built from it. Nothing here imports torch."""
