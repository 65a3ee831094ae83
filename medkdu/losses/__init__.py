"""The loss of the paper, and its kernels. They need torch alone. Each baseline's loss lies beside its method."""
