"""One small program for each thing that the simulator assumes of a device. Each runs in the child
process, on whichever device it has, and says whether the assumption held."""
