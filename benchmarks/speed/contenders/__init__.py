"""One training program per library. Each runs in that library's own environment, in turns."""
