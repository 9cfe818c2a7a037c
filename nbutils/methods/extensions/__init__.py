"""TV-Contrastive and TV-Calibrated, two task-vector methods that are not the paper's."""
