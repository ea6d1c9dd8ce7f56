"""The pipeline, and the program that it gives."""
