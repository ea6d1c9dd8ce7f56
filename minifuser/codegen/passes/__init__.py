"""Each pass takes a draft and its statements to new statements, and knows no other pass."""
