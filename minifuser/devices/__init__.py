"""Where kernels compile and run: a GPU, or the emulator."""
