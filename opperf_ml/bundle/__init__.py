"""What a trained model is made of, and how it is stored."""
