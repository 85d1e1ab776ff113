"""Programs: lists of kernel calls that run over blocks of steps without the GIL."""
