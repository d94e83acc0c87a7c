"""What the text of a cell or a function tells, without running it. `syntax` is the way in."""
