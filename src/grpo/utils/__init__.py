"""The machine and the process: other processes, signals, devices, memory and the terminal."""
