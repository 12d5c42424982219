"""What a server needs of a prediction: requests as data, several requests in one step, and compiling beforehand."""
