"""What a deployment is, and which operators it runs. Nothing here knows how long they take."""
