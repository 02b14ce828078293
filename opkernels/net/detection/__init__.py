"""This package runs YOLO detectors, from a picture to its boxes. See docs/detection.md."""
