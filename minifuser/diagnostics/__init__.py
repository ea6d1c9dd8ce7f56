"""What the compiler tells its users: explanations, pictures, logs, dumps and scripts that repeat a fault."""
