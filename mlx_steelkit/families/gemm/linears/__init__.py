"""Several layers on one input, in one launch. Each is an ordinary product, called a member."""
