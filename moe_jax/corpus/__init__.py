"""Text that a model reads whole: the layouts of a data set's rows, and samples to calibrate or score on."""
