"""A group of concrete nodes to a loop body, arranged to suit memory."""
