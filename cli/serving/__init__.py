"""`tfl serve`: a model behind the HTTP interfaces of TensorFlow Serving and OpenAI."""
