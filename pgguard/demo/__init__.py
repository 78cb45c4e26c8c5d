"""`pgguard demo`, and the throwaway servers that it shares with the tests and the benchmark."""
