"""What `preprocess=` says about a camera: its frames, its calibration, and the model's input that they become."""
