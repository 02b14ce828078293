"""Running a program: its kernels, its memory plan, its executor and its profile."""
