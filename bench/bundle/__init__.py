"""What is uploaded: choosing files, keeping secrets out, and git."""
