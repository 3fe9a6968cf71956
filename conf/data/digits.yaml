# scikit-learn's handwritten digits: 1,797 images of 8x8 pixels, of which 300 are the test split.
source: digits
validation_fraction: 0.2
