"""The page on which questions are answered, and the media that it shows."""
