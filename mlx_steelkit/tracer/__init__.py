"""From an element-wise MLX function to a Program: one value's worth of scalar operations.

captures   finds what the function closes over, and makes those arrays arguments
graph      exports its primitives, and checks that it is element-wise
lowering   turns them into a Program, pushing views and lookups down to the arrays
program    defines a Program and its operations, and evaluates one in MLX
size       counts the primitives behind an array, however deep its history
trace      joins them, and knows when the last trace still holds
"""
