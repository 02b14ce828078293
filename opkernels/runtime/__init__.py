"""Internal: devices, arrays, plans, compilers and threads. Nothing here knows an operator."""
