"""The backends for a CPU: oneDNN, our kernels in c/, and AMX."""
