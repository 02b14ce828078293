"""One package for each kind of device, with its memory, its compiler and its launches."""
