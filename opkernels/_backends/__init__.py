"""Each backend manages the memory, the compiler and the launches of one kind of device."""
