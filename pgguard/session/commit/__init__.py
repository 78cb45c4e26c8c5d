"""A commit in named phases, and the preview that stops short of the last."""
