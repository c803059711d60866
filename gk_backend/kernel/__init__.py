"""The Kernel IR: a scalar DAG over named axes, shared by both targets."""
